// Prints, on request, the return addresses of an allocation that a Vec makes.
use std::alloc::{GlobalAlloc, Layout, System};

extern "C" {
    fn backtrace(addresses: *mut usize, most: i32) -> i32;
}

static mut STACK: [usize; 32] = [0; 32];
struct Watching;

unsafe impl GlobalAlloc for Watching {
    #[inline(never)]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() == 4321 {
            backtrace(std::ptr::addr_of_mut!(STACK) as *mut usize, 32);
        }
        System.alloc(layout)
    }
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        System.dealloc(block, layout)
    }
}

#[global_allocator]
static ALLOCATOR: Watching = Watching;

mod jobs {
    #[inline(never)]
    pub fn load(text: &str) -> Vec<u8> {
        let mut bytes = Vec::new();
        bytes.reserve_exact(4321);
        bytes.extend(text.bytes());
        bytes
    }
}

fn main() {
    println!("ready");
    let mut line = String::new();
    while std::io::stdin().read_line(&mut line).unwrap() > 0 {
        let loaded = jobs::load(&line);
        unsafe { std::ptr::read_volatile(loaded.as_ptr()) };
        println!("{:?}", unsafe { std::ptr::read_volatile(std::ptr::addr_of!(STACK)) });
    }
}
