/* SPDX-License-Identifier: BSD-2-Clause */
/* VIADUCT_LOG=trace names each packet, and without it the library prints nothing. */
#include "conformance.h"

#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <unistd.h>

static int log_fd, real_stderr;

static void show_log(int signal)
{
    (void)signal;
    /* NOLINTNEXTLINE(bugprone-signal-handler,cert-sig30-c): it is a bare system call */
    sendfile(real_stderr, log_fd, &(off_t){0}, MIB);
}

/* A failed assertion writes to the log too, so an abort shows it. */
static void capture_stderr(void)
{
    log_fd = memfd_create("log", MFD_CLOEXEC);
    real_stderr = dup(STDERR_FILENO);
    assert_sys(dup2(log_fd, STDERR_FILENO));
    signal(SIGABRT, show_log);
}

static const char *end_capture(void)
{
    static char text[MIB];
    assert_sys(dup2(real_stderr, STDERR_FILENO));
    assert_sys(pread(log_fd, text, sizeof(text) - 1, 0));
    return text;
}

/* Two pieces keep a large message from being copied directly. */
static void send_and_put_each_way(struct side *s, const struct vd_conn_opts *opts)
{
    uint8_t *buf = buffer(LARGE);
    meet(s, opts);
    const struct region region = share(s, LARGE, ALL_RIGHTS);
    for (unsigned i = 0; is_server && i < 6; i++)
        post_recv(s, buf, LARGE, 0);
    side_barrier(s);
    for (unsigned i = 0; !is_server && i < 4; i++) {
        const struct iovec pieces[] = {{buf, 1}, {buf + 1, i < 2 ? 1 : LARGE - 1}};
        side_post(s, vd_sendmsg(s->conn, &(struct vd_send_args){pieces, 2, .flags = i % 2 ? VD_IMM : 0}));
        post_put(s, buf, pieces[1].iov_len, &region, 0, .flags = i % 2 ? VD_IMM : 0);
    }
    if (is_server)
        return;
    if (opts->reliability != VD_UNRELIABLE) {
        side_post(s, vd_fetch_add(s->conn, region.addr, region.key, 1, 0, NULL));
        side_post(s, vd_map(s->conn, 8, region.addr, region.key, NULL));
        const struct vd_completion done = side_next(s, VD_OP_MAP);
        if (done.status == 0)
            vd_unmap(done.buf, 8);
    }
    side_post(s, vd_flush(s->conn, NULL));
    side_expect(s, VD_OP_FLUSH, 0);
}

static void be_turned_down(struct side *s)
{
    const struct vd_conn_opts opts = conn_opts(NULL);
    if (is_server) {
        assert_status(vd_reject(side_expect(s, VD_OP_REQUEST, 0).conn, NULL, 0), 0);
    } else {
        assert_status(vd_connect(s->worker, s->address, &opts, &s->conn), 0);
        side_expect(s, VD_OP_CONNECT, -EPERM);
    }
}

static const char *log_of_everything(struct side *s)
{
    capture_stderr();
    start(s, &(struct vd_worker_opts){.secret = "secret", .secret_len = 6});
    be_turned_down(s);
    send_and_put_each_way(s, &(struct vd_conn_opts){0});
    part(s);
    send_and_put_each_way(s, &(struct vd_conn_opts){.flags = VD_CONN_STRICT, .reliability = VD_UNRELIABLE});
    part(s);
    return end_capture();
}

static void assert_logged(const char *log, const char *packet, bool sent)
{
    char words[64];
    snprintf(words, sizeof(words), "%s %s,", sent ? "send" : "recv", packet);
    if (!strstr(log, words))
        fail_because("the log has no \"%s\"", words);
}

static void the_trace_names_each_packet_at_both_ends(struct side *s)
{
    static const char *const from_client[] = {"CONN_REQ",    "CONN_ACK",  "EAGER",         "EAGER_IMM",
                                              "3WAY_REQ",    "3WAY_DONE", "3WAY_DONE_IMM", "PUT_REQ",
                                              "PUT_REQ_IMM", "PUT_DONE",  "PUT_DONE_IMM",  "ATOMIC_REQ"};
    static const char *const from_server[] = {"CONN_ACCEPT", "CONN_REJECT", "3WAY_OK", "PUT_OK", "REPORT"};
    setenv("VIADUCT_LOG", "trace", 1);
    const char *log = log_of_everything(s);
    for (size_t i = 0; i < COUNT_OF(from_client); i++)
        assert_logged(log, from_client[i], !is_server);
    for (size_t i = 0; i < COUNT_OF(from_server); i++)
        assert_logged(log, from_server[i], is_server);
    if (config->link == VD_LINK_SHM && config->mappable && !config->isolated) {
        assert_logged(log, "MAP_REQ", !is_server);
        assert_logged(log, "MAP_OK", is_server);
    }
    assert_that(strstr(log, " CONN_CHALLENGE,") && strstr(log, " CONN_PROOF,"));
}

static void nothing_is_printed_unless_asked_for(struct side *s)
{
    unsetenv("VIADUCT_LOG");
    assert_string_equal(log_of_everything(s), "");
}

const struct test_case trace_cases[] = {
    CASE(the_trace_names_each_packet_at_both_ends),
    CASE(nothing_is_printed_unless_asked_for),
    {0},
};
