/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Processes that exchange random traffic over both links while they are killed, stopped and replaced. Every byte is
 * checked. The seed fixes each process's settings and choices and the order of the faults, but not the scheduling.
 */
#include "support/traffic.h"

#include <getopt.h>
#include <inttypes.h>
#include <netinet/in.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define NODES_MAX 8
#define WEEK_S 604800
#define OUTGOING 3
#define STALL_MS 20000
#define REPORT_MS 60000

/* What all the processes see. */
static struct board {
    atomic_ullong operations, bytes, connections;
} * board;

static char directory[] = "/tmp/viaduct-soak-XXXXXX";
static unsigned node_count = 4;
static int seconds = 60;
static uint64_t seed;

struct node {
    unsigned index;
    uint64_t seed;
    unsigned ports[NODES_MAX];
};

static void address_of(const struct node *node, unsigned index, bool tcp, char text[VD_ADDR_TEXT_MAX])
{
    if (tcp)
        snprintf(text, VD_ADDR_TEXT_MAX, "tcp://127.0.0.1:%u", node->ports[index]);
    else
        snprintf(text, VD_ADDR_TEXT_MAX, "unix:%s/%u", directory, index);
}

static void connect_at_random(struct hub *hub, const struct node *node, uint64_t *rng, struct flow **flow)
{
    char address[VD_ADDR_TEXT_MAX];
    const unsigned index = rng_below(rng, node_count); /* ourselves included */
    address_of(node, index, rng_below(rng, 3) == 0, address);
    hub->mappable = rng_below(rng, 2);
    hub->flags = rng_below(rng, 4) ? 0 : VD_CONN_ISOLATED;
    *flow = hub_connect(hub, address);
}

/* Closes the flows that have ended, and fails if one ended for a bad reason or is stuck. */
static void tend(struct hub *hub)
{
    static struct {
        int64_t created_ns, at_ms;
        uint64_t completed;
    } seen[HUB_FLOWS];
    for (size_t i = 0; i < HUB_FLOWS; i++) {
        struct flow *flow = &hub->flows[i];
        if (!flow->work)
            continue;
        if (seen[i].created_ns != flow->created_ns || seen[i].completed != flow->completed) {
            board->connections += flow->completed > 0 && (seen[i].created_ns != flow->created_ns || !seen[i].completed);
            seen[i].created_ns = flow->created_ns;
            seen[i].completed = flow->completed;
            seen[i].at_ms = clock_ms();
        }
        if (clock_ms() - seen[i].at_ms > STALL_MS)
            fail_because("a connection is stuck, with status %d", flow->status);
        /* A node that retires rejects the requests that it has not yet accepted. */
        const bool refused = !flow->established && (flow->status == -ECONNREFUSED || flow->status == -EPERM);
        if (flow->status != 0 && flow->status != -ESHUTDOWN && !refused)
            assert_status(flow->status, -ECONNRESET);
        if (flow->ended_ns != 0)
            flow_close(flow, vd_close);
    }
}

static void run_node(struct peer *parent, void *arg)
{
    const struct node *node = arg;
    uint64_t rng = node->seed;
    struct hub hub = {.seed = rng_next(&rng), .max_len = (size_t)1024 << rng_below(&rng, 14)};
    struct flow *outgoing[OUTGOING] = {0};
    int64_t created_ns[OUTGOING] = {0};
    char address[VD_ADDR_TEXT_MAX];
    setenv("VIADUCT_CRC", rng_below(&rng, 2) ? "on" : "off", 1);
    if (rng_below(&rng, 4) == 0)
        deny_process_vm();
    hub.worker_opts.flags = rng_below(&rng, 4) ? 0 : VD_WORKER_AUTO;
    hub_start(&hub);
    for (int tcp = 0; tcp < 2; tcp++) {
        address_of(node, node->index, tcp, address);
        hub_listen(&hub, address, NULL);
    }
    peer_tell(parent, "", 1);

    for (char word; recv(parent->fd, &word, 1, MSG_DONTWAIT) < 0;) {
        const size_t i = rng_below(&rng, OUTGOING);
        if (!outgoing[i] || !outgoing[i]->work || outgoing[i]->created_ns != created_ns[i]) {
            connect_at_random(&hub, node, &rng, &outgoing[i]);
            created_ns[i] = outgoing[i]->created_ns;
        } else if (rng_below(&rng, 16) == 0) {
            flow_close(outgoing[i], rng_below(&rng, 2) ? vd_close : vd_abort);
        }
        for (uint64_t steps = rng_size(&rng, 200) + 1; steps > 0; steps--)
            hub_step(&hub, 1);
        tend(&hub);
        board->operations += hub.completed;
        board->bytes += hub.bytes;
        hub.completed = hub.bytes = 0;
    }
    hub_destroy(&hub);
    assert_int_equal(count_mappings("memfd:"), 0);
}

/* A socket that is bound but does not listen keeps the port ours between one node's death and the next one's start. */
static unsigned reserve_port(void)
{
    struct sockaddr_in addr = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    const int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    assert_sys(bind(fd, (struct sockaddr *)&addr, sizeof(addr)));
    assert_sys(setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)));
    assert_sys(getsockname(fd, (struct sockaddr *)&addr, &(socklen_t){sizeof(addr)}));
    return ntohs(addr.sin_port);
}

static struct peer start_node(struct node *node, unsigned index, uint64_t *rng)
{
    char ready;
    node->index = index;
    node->seed = rng_next(rng);
    struct peer peer = peer_start(run_node, node);
    peer_hear(&peer, &ready, 1);
    return peer;
}

static void retire(struct peer *peer)
{
    peer_tell(peer, "", 1);
    peer_join(peer);
}

static void report(int64_t elapsed_ms, unsigned kills)
{
    printf("%" PRId64 " s: %llu operations, %.1f GiB, %llu connections, %u kills\n", elapsed_ms / 1000,
           board->operations + 0, (double)board->bytes / (1 << 30), board->connections / 2, kills);
}

static void supervise(struct peer *parent, void *unused)
{
    (void)parent, (void)unused;
    struct node node = {0};
    struct peer nodes[NODES_MAX];
    uint64_t rng = seed;
    unsigned kills = 0;
    for (unsigned i = 0; i < node_count; i++)
        node.ports[i] = reserve_port();
    for (unsigned i = 0; i < node_count; i++)
        nodes[i] = start_node(&node, i, &rng);
    const int64_t begin = clock_ms();
    for (int64_t next_report = REPORT_MS; clock_ms() - begin < seconds * 1000;) {
        sleep_ms((int)rng_below(&rng, 300));
        /* Node 0 is never replaced, so that what builds up slowly has time to show. */
        const unsigned index = rng_below(&rng, node_count);
        const uint64_t fault = rng_below(&rng, 4);
        if (fault == 0 || index == 0) {
            peer_stop(&nodes[index]);
            sleep_ms((int)rng_below(&rng, 50));
            kill(nodes[index].pid, SIGCONT);
        } else {
            (fault == 1 ? retire : peer_kill)(&nodes[index]);
            kills += fault != 1;
            nodes[index] = start_node(&node, index, &rng);
        }
        if (clock_ms() - begin >= next_report) {
            report(clock_ms() - begin, kills);
            next_report += REPORT_MS;
        }
    }
    for (unsigned i = 0; i < node_count; i++)
        retire(&nodes[i]);
    report(clock_ms() - begin, kills);
    assert_that(board->operations > 0);
}

static bool parse_options(int argc, char **argv)
{
    static const struct option options[] = {
        {"seconds", required_argument, NULL, 't'},
        {"seed", required_argument, NULL, 's'},
        {"processes", required_argument, NULL, 'p'},
        {0},
    };
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        char *end;
        if (option == '?')
            return false;
        const uint64_t value = strtoull(optarg, &end, 10);
        if (end == optarg || *end != '\0' || (option != 's' && value > WEEK_S))
            return false;
        if (option == 't')
            seconds = (int)value;
        else if (option == 's')
            seed = value;
        else
            node_count = value;
    }
    return optind == argc && seconds > 0 && node_count >= 2 && node_count <= NODES_MAX;
}

int main(int argc, char **argv)
{
    seed = (uint64_t)time(NULL);
    if (!parse_options(argc, argv)) {
        fprintf(stderr, "Usage: soak [--seconds N] [--seed N] [--processes 2..%d]\n", NODES_MAX);
        return 2;
    }
    setvbuf(stdout, NULL, _IOLBF, 0);
    printf("seed %" PRIu64 ", %u processes, %d s\n", seed, node_count, seconds);
    board = mmap(NULL, sizeof(*board), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_that(board != MAP_FAILED && mkdtemp(directory));
    struct peer supervisor = peer_start(supervise, NULL);
    const int status = peer_wait(&supervisor, seconds * 1000 + 4 * patience_ms());
    run_shell("rm -r %s", directory);
    printf("%s with seed %" PRIu64 "\n", status == 0 ? "passed" : "FAILED", seed);
    return status != 0;
}
