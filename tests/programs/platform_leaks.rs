// Each line on standard input leaks a box and a grown vector, and drops their like.
use std::hint::black_box;
use std::io::BufRead;

#[repr(align(256))]
struct Aligned([u8; 256]);

fn grown() -> Vec<u8> {
    let mut bytes = black_box(vec![0; 10]);
    bytes.reserve_exact(2990);
    bytes
}

#[no_mangle]
#[inline(never)]
fn site_leak() {
    std::mem::forget(black_box((Box::new([7u8; 100]), Box::new(Aligned([7; 256])), grown())));
    black_box(());
}

#[no_mangle]
#[inline(never)]
fn site_churn() {
    for _ in 0..10 {
        black_box((Box::new([7u8; 100]), Box::new(Aligned([7; 256])), grown()));
    }
}

fn main() {
    println!("ready");
    for _ in std::io::stdin().lock().lines() {
        site_leak();
        site_churn();
        println!("ok");
    }
}
