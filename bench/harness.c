/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The same ping-pong and streaming loops for every library.
 *
 * It reads jobs from standard input, one a line, and answers each with two numbers. The first is the figure:
 *     lat|rate|bw SIZE MILLISECONDS [touch] [paced] gives ns one way, messages a second or bytes a second
 * The second is the nanoseconds that a cache line took to cross between the two CPUs, or 0 if that changed during the
 * run. A hypervisor moves CPUs about, and only figures with a like crossing can be compared.
 * Between jobs both sides sleep, so one can keep many harnesses ready and alternate short runs among them.
 */
#include "harness.h"

#include <errno.h>
#include <getopt.h>
#include <seccomp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define BYTES_UNDER_WAY (8U << 20)
#define TOUCH_BUFFERS 4
#define RECEIVES_AHEAD 32 /* in a ping-pong */
#define PAGE 4096
#define USAGE \
    "usage: [--cpus A,B] [--tcp] [--deny-process-vm] [--inject] [--shared] [--blocking] [--idle N] " \
    "[--provider NAME] [--version] < JOBS"

uint64_t harness_sent, harness_received;

enum test { LAT, RATE, BW, QUIT };

struct job {
    enum test test;
    bool touch; /* the sender writes every byte, and the receiver reads and checks it */
    bool paced; /* the sender never outruns the receives, which spares a library its unexpected messages */
    size_t size;
    uint64_t ns;
};

static struct meeting {
    _Alignas(CACHE_PAIR) _Atomic uint64_t arrivals;
    _Atomic uint64_t count;                         /* of the next round, or 0 after the last */
    _Atomic uint64_t end_ns;                        /* when the receiver had everything */
    _Alignas(CACHE_PAIR) _Atomic uint64_t receives; /* posted in this round, if paced */
    _Alignas(CACHE_PAIR) _Atomic uint64_t baton;
} * meeting;

static int side;
static uint8_t *buffers;
static size_t buffers_len;

void *harness_malloc(size_t len)
{
    void *memory;

    if (posix_memalign(&memory, PAGE, len) != 0)
        die("cannot allocate %zu bytes", len);
    return memory;
}

__attribute__((weak)) void *backend_alloc(size_t len)
{
    return harness_malloc(len);
}

__attribute__((weak)) void backend_free(void *block)
{
    free(block);
}

static size_t stride(const struct job *job)
{
    return (job->size + PAGE) / PAGE * PAGE;
}

static void provide_buffers(const struct job *job)
{
    const size_t len = stride(job) * (job->test == LAT ? 2 : job->touch ? TOUCH_BUFFERS : 1);

    if (len <= buffers_len)
        return;
    if (buffers)
        backend_free(buffers);
    buffers = backend_alloc(len);
    buffers_len = len;
    memset(buffers, 0xa5, len); /* untouched pages would all be the kernel's one page of zeros */
}

/* Waits for the other side, making the progress that it may need from us. */
static void meet(void)
{
    static uint64_t meetings;

    meetings++;
    meeting->arrivals++;
    while (meeting->arrivals < 2 * meetings)
        backend_progress();
}

/* Returns the least of a few timings, since an interrupt can only add to one. */
static double time_crossing(void)
{
    enum { TIMINGS = 5, TRIPS = 20 };
    static uint64_t passes;
    uint64_t least = UINT64_MAX;

    for (int timing = 0; timing < TIMINGS; timing++) {
        const uint64_t start = now_ns();
        for (const uint64_t end = passes + 2 * TRIPS; passes < end; passes += 2) {
            while (meeting->baton != passes + side)
                continue;
            atomic_store_explicit(&meeting->baton, passes + side + 1, memory_order_release);
        }
        const uint64_t ns = now_ns() - start;
        least = ns < least ? ns : least;
    }
    return (double)least / (2 * TRIPS);
}

static void must_send(void *buf, size_t len)
{
    while (!backend_send(buf, len))
        backend_progress();
}

static void must_recv(void *buf, size_t len)
{
    while (!backend_recv(buf, len))
        backend_progress();
}

static void await(const uint64_t *counter, uint64_t value)
{
    while (*counter < value)
        backend_progress();
}

static void ping_pong(const struct job *job, uint64_t count)
{
    uint8_t *in = buffers + stride(job);

    for (uint64_t i = 0; i < RECEIVES_AHEAD && i < count; i++)
        must_recv(in, job->size);
    for (uint64_t turn = 1; turn <= count; turn++) {
        if (side == 1)
            await(&harness_received, turn);
        must_send(buffers, job->size);
        if (turn + RECEIVES_AHEAD <= count)
            must_recv(in, job->size); /* while the message travels */
        await(&harness_sent, turn);
        if (side == 0)
            await(&harness_received, turn);
    }
}

/* Without `touch` all messages share one buffer, as in ucx_perftest and the OSU benchmarks. */
static uint8_t *buffer(const struct job *job, uint64_t number)
{
    return job->touch ? buffers + number % TOUCH_BUFFERS * stride(job) : buffers;
}

static uint64_t depth(const struct job *job)
{
    uint64_t most = job->touch ? TOUCH_BUFFERS : HARNESS_DEPTH;

    while (most > 2 && most * job->size > BYTES_UNDER_WAY)
        most /= 2;
    return most;
}

static void send_stream(const struct job *job, uint64_t count)
{
    const uint64_t window = depth(job);
    uint64_t posted = 0;
    uint64_t allowed = job->paced ? 0 : count;

    while (harness_sent < count) {
        if (posted == allowed && job->paced)
            allowed = atomic_load_explicit(&meeting->receives, memory_order_relaxed);
        const uint64_t limit = harness_sent + window < allowed ? harness_sent + window : allowed;
        if (!job->touch) {
            while (posted < limit && backend_send(buffers, job->size))
                posted++;
        } else if (posted < limit) {
            memset(buffer(job, posted), (uint8_t)posted, job->size);
            must_send(buffer(job, posted++), job->size);
        }
        backend_progress();
    }
}

/* Reads every byte. They are all equal, unless the library has finished its operations out of order. */
static bool uniform(const uint8_t *buf, size_t len, uint8_t value)
{
    return len == 0 || (buf[0] == value && memcmp(buf, buf + 1, len - 1) == 0);
}

static void receive_stream(const struct job *job, uint64_t count)
{
    const uint64_t window = depth(job);

    for (uint64_t posted = 0, published = 0, taken = 0; taken < count;) {
        const uint64_t limit = taken + window < count ? taken + window : count;
        while (posted < limit && backend_recv(buffer(job, posted), job->size))
            posted++;
        if (job->paced && posted != published)
            atomic_store_explicit(&meeting->receives, published = posted, memory_order_relaxed);
        backend_progress();
        if (!job->touch) {
            taken = harness_received;
        } else if (taken < harness_received) {
            /* The counter does not say which receive has finished, so wait for all before calling this one wrong. */
            if (!uniform(buffer(job, taken), job->size, (uint8_t)taken)) {
                await(&harness_received, posted);
                if (!uniform(buffer(job, taken), job->size, (uint8_t)taken))
                    die("a message arrived with the wrong bytes");
            }
            taken++;
        }
    }
    meeting->end_ns = now_ns();
}

/* Runs as many messages as side 0 says. Returns the time, on side 0, or 0 if there were none. */
static uint64_t run_round(const struct job *job, uint64_t count, double *crossing)
{
    if (side == 0)
        meeting->count = count;
    meet();
    count = meeting->count;
    harness_sent = harness_received = 0;
    meeting->receives = 0;
    meet();
    *crossing = time_crossing();
    if (count == 0)
        return 0;

    const uint64_t start = now_ns();
    if (job->test == LAT)
        ping_pong(job, count);
    else if (side == 0)
        send_stream(job, count);
    else
        receive_stream(job, count);
    const uint64_t end = now_ns();
    meet();
    return (job->test == LAT ? end : meeting->end_ns) - start;
}

static void lead(const struct job *job)
{
    double before;
    double after;
    uint64_t count = 1;
    uint64_t ns = run_round(job, count, &before);

    /* The first message may include connecting, so only the slowest jobs let it set the count. */
    while (ns < job->ns / 8 || (count == 1 && job->size < BYTES_UNDER_WAY))
        ns = run_round(job, count *= 4, &before);
    count = count * job->ns / (ns + 1) + (job->test == LAT ? 1 : 2);
    ns = run_round(job, count, &before);
    run_round(job, 0, &after);

    const double rate = (double)count * 1e9 / (double)ns;
    const double figures[] = {[LAT] = 1e9 / rate / 2, [RATE] = rate, [BW] = rate * (double)job->size};
    const bool steady = before < 2 * after && after < 2 * before;
    printf("%.6g %.0f\n", figures[job->test], steady ? (before + after) / 2 : 0);
    fflush(stdout);
}

static struct job read_job(void)
{
    static const char *const tests[] = {"lat", "rate", "bw"};
    struct job job = {.test = LAT};
    char line[128];
    char words[5][32] = {""};

    if (!fgets(line, sizeof(line), stdin))
        return (struct job){.test = QUIT};
    const int count = sscanf(line, "%31s %31s %31s %31s %31s", words[0], words[1], words[2], words[3], words[4]);
    while (job.test < QUIT && strcmp(words[0], tests[job.test]) != 0)
        job.test++;
    job.touch = job.test != LAT && strstr(line, " touch");
    job.paced = job.test != LAT && strstr(line, " paced");
    if (job.test == QUIT || count != 3 + job.touch + job.paced)
        die("a job is 'lat SIZE MS' or 'rate|bw SIZE MS [touch] [paced]', not %s", line);
    /* Sends may complete in any order, so only the receiver's progress shows which buffer is free to be rewritten. */
    job.paced |= job.touch;
    job.size = parse_count(words[1]);
    job.ns = parse_count(words[2]) * 1000000;
    return job;
}

static void run_jobs(void)
{
    for (;;) {
        struct job job;
        if (side == 0) {
            job = read_job();
            pair_tell(&job, sizeof(job));
        } else {
            pair_hear(&job, sizeof(job));
        }
        if (job.test == QUIT)
            return;
        provide_buffers(&job);
        if (side == 0)
            lead(&job);
        while (side == 1 && run_round(&job, 0, &(double){0}) != 0)
            continue;
    }
}

/* As the default profiles of container runtimes have done. */
static void deny_process_vm(void)
{
    scmp_filter_ctx filter = seccomp_init(SCMP_ACT_ALLOW);

    if (!filter || seccomp_rule_add(filter, SCMP_ACT_ERRNO(EPERM), SCMP_SYS(process_vm_readv), 0) != 0 ||
        seccomp_rule_add(filter, SCMP_ACT_ERRNO(EPERM), SCMP_SYS(process_vm_writev), 0) != 0 ||
        seccomp_load(filter) != 0)
        die("cannot load a seccomp filter");
    seccomp_release(filter);
}

static void parse_options(int argc, char **argv, struct harness_options *options, int cpus[2])
{
    static const struct option known[] = {{"cpus", 1, NULL, 'c'},
                                          {"tcp", 0, NULL, 't'},
                                          {"deny-process-vm", 0, NULL, 'd'},
                                          {"inject", 0, NULL, 'j'},
                                          {"shared", 0, NULL, 's'},
                                          {"blocking", 0, NULL, 'b'},
                                          {"idle", 1, NULL, 'i'},
                                          {"provider", 1, NULL, 'p'},
                                          {"version", 0, NULL, 'v'},
                                          {0}};

    for (int found; (found = getopt_long(argc, argv, "", known, NULL)) != -1;) {
        options->tcp |= found == 't';
        options->inject |= found == 'j';
        options->shared |= found == 's';
        options->blocking |= found == 'b';
        if (found == '?' || (found == 'c' && !strchr(optarg, ',')))
            die(USAGE);
        if (found == 'c') {
            cpus[0] = (int)parse_count(strsep(&optarg, ","));
            cpus[1] = (int)parse_count(optarg);
        } else if (found == 'i') {
            options->idle = parse_count(optarg);
        } else if (found == 'p') {
            options->provider = optarg;
        } else if (found == 'd') {
            deny_process_vm();
        } else if (found == 'v') {
            exit(puts(backend_version()) < 0);
        }
    }
}

int main(int argc, char **argv)
{
    struct harness_options options = {.commons = pair_share(HARNESS_COMMONS)};
    int cpus[2] = {0, 1};

    parse_options(argc, argv, &options, cpus);
    meeting = pair_share(sizeof(*meeting));
    options.side = side = pair_start(cpus[0], cpus[1]);
    backend_open(&options);
    run_jobs();
    if (buffers)
        backend_free(buffers);
    backend_close();
    pair_finish();
    return 0;
}
