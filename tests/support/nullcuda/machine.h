/* What the stand-in's libraries share across processes: the counters, and who holds memory on each card.
 * It lives in the file that NULL_MACHINE names. __init__.py knows the counters' order. */
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { KERNELS, GEMMS, SYNCS, H2D, H2D_BYTES, D2H, REPLAYS, CAPTURES, D2D, PEER_COPIES, N_COUNTS };
enum { MAX_CARDS = 16, MAX_PROCESSES = 256, MAX_COMMUNICATORS = 128 };

typedef struct {
    long pid;
    long held_bytes[MAX_CARDS];
} Process;

typedef struct {
    long counts[N_COUNTS];
    long n_processes;
    Process processes[MAX_PROCESSES];
    long n_communicators;
    volatile long posted[MAX_COMMUNICATORS][MAX_CARDS]; /* sends and collectives that each NCCL rank has begun */
} Machine;

static long env(const char *name) { return atol(getenv(name)); }

#define TOTAL_BYTES (env("NULL_GIB") << 30)
#define DRIVER_BYTES (1L << 29) /* NVML's "reserved" */

static Machine *machine(void) {
    static Machine *mapped;
    if (!mapped) {
        int file = open(getenv("NULL_MACHINE"), O_RDWR | O_CLOEXEC);
        mapped = mmap(0, sizeof(Machine), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
        close(file);
    }
    return mapped;
}

/* A process that has died holds nothing. */
static long held_bytes(const Process *process, int card) {
    long held = process->held_bytes[card];
    return held && (kill(process->pid, 0) == 0 || errno == EPERM) ? held : 0; /* EPERM: it is another user's */
}

static long free_bytes(int card) {
    long left = TOTAL_BYTES - DRIVER_BYTES;
    for (long i = 0; i < machine()->n_processes; i++)
        left -= held_bytes(&machine()->processes[i], card);
    return left;
}
