/* A FUSE file system that has one file under every name. It answers an open only when told to, and honours
 * interrupts, as CVMFS and libfuse's `intr` do. */
#include <fcntl.h>
#include <linux/fuse.h>
#include <poll.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/uio.h>

#define OWN_DIRECTORY "/mnt"
#define FUSE_DIRECTORY OWN_DIRECTORY "/fuse"

/* In a mount namespace of the caller's own, with an empty OWN_DIRECTORY. Gives the server's end. */
static int mount_fuse(void)
{
    char options[80];
    int device = open("/dev/fuse", O_RDWR);
    snprintf(options, sizeof options, "fd=%d,rootmode=40000,user_id=0,group_id=0", device);
    if (unshare(CLONE_NEWNS) || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) ||
        mount("own", OWN_DIRECTORY, "tmpfs", 0, NULL) || mkdir(FUSE_DIRECTORY, 0700) ||
        mount("slow", FUSE_DIRECTORY, "fuse", 0, options))
        return -1;
    return device;
}

static void reply(int device, uint64_t request, int error, void *answer, size_t bytes)
{
    struct fuse_out_header head = {sizeof head + bytes, -error, request};
    (void)!writev(device, (struct iovec[]){{&head, sizeof head}, {answer, bytes}}, 2);
}

/* Serves for ever. An open is answered once the descriptor `go` can be read. */
static void serve_fuse(int device, int go)
{
    static char buffer[1 << 17];
    struct fuse_in_header *request = (void *)buffer;
    for (uint64_t opening = 0;;) {
        struct pollfd ready[] = {{device, POLLIN}, {opening ? go : -1, POLLIN}};
        poll(ready, 2, -1);
        if (ready[1].revents) {
            reply(device, opening, 0, &(struct fuse_open_out){0}, sizeof(struct fuse_open_out));
            opening = 0;
        }
        if (!ready[0].revents || read(device, buffer, sizeof buffer) < 0)
            continue;
        struct fuse_init_out start = {.major = 7, .minor = 26, .max_write = 4096};
        struct fuse_entry_out entry = {.nodeid = 2, .attr = {.ino = 2, .mode = S_IFREG | 0444, .nlink = 1}};
        switch (request->opcode) {
        case FUSE_INIT: reply(device, request->unique, 0, &start, sizeof start); break;
        case FUSE_LOOKUP: reply(device, request->unique, 0, &entry, sizeof entry); break;
        case FUSE_OPEN: opening = request->unique; break;
        case FUSE_INTERRUPT: /* not EINTR, which could be hidden: the test is that no interrupt comes at all */
            reply(device, opening, ECANCELED, NULL, 0);
            opening = 0;
            break;
        case FUSE_FORGET: break;
        default: reply(device, request->unique, ENOSYS, NULL, 0);
        }
    }
}
