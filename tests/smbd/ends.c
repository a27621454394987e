/* SPDX-License-Identifier: BSD-2-Clause */
/* Sets up and takes down the two ends of a test. */
#include "ends.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static char listen_address[VD_ADDR_TEXT_MAX];

bool on_tcp(void)
{
    return listen_address[0] != 'u';
}

int run_on_links(const struct CMUnitTest *tests, size_t count)
{
    char folder[] = "/tmp/viaduct-smbd-XXXXXX";
    if (!mkdtemp(folder))
        return 1;
    snprintf(listen_address, sizeof(listen_address), "127.0.0.1:0");
    int failed = _cmocka_run_group_tests("tcp", tests, count, NULL, NULL);
    snprintf(listen_address, sizeof(listen_address), "unix:%s/socket", folder);
    failed += _cmocka_run_group_tests("shm", tests, count, NULL, NULL);
    unlink(listen_address + sizeof("unix:") - 1);
    rmdir(folder);
    return failed;
}

struct vd_worker *make_worker(uint32_t flags)
{
    struct vd_worker *worker;
    const struct vd_worker_opts opts = {.size = sizeof(opts), .flags = flags, .timeout_ms = patience_ms()};
    assert_status(vd_worker_create(&opts, &worker), 0);
    return worker;
}

void end_listen(struct end *end, const char *address, struct vd_smbd_opts opts)
{
    uint8_t packed[VD_ADDR_MAX];
    opts.size = sizeof(opts);
    opts.negotiate_ms = opts.negotiate_ms ? opts.negotiate_ms : (uint32_t)patience_ms();
    assert_status(vd_smbd_listen(end->worker, address ? address : listen_address, &opts, &end->listener), 0);
    assert_status(vd_smbd_listener_addr(end->listener, packed, &(size_t){sizeof(packed)}), 0);
    assert_status(vd_addr_format(packed, end->address, &(size_t){sizeof(end->address)}), 0);
}

int end_connect(struct end *end, struct vd_smbd_opts opts, struct vd_smbd_conn **out)
{
    opts.size = sizeof(opts);
    return vd_smbd_connect(end->worker, end->address, &opts, out);
}

static void serve(struct peer *parent, void *arg)
{
    const struct scene *scene = arg;
    struct end end = {.worker = make_worker(scene->no_thread ? 0 : VD_WORKER_AUTO), .peer = *parent};
    end_listen(&end, NULL, scene->server_opts);
    peer_tell(parent, end.address, sizeof(end.address));
    if (!scene->no_accept)
        assert_status(vd_smbd_accept(end.listener, NULL, patience_ms(), &end.conn), 0);
    scene->server(&end);
    if (!scene->no_thread)
        peer_barrier(parent);
    vd_worker_destroy(end.worker);
}

void play(const struct scene *scene)
{
    struct end end = {.peer = peer_start(serve, (void *)scene)};
    end.worker = make_worker(scene->no_thread ? 0 : VD_WORKER_AUTO);
    peer_hear(&end.peer, end.address, sizeof(end.address));
    if (!scene->no_connect)
        assert_status(end_connect(&end, scene->client_opts, &end.conn), 0);
    scene->client(&end);
    if (!scene->no_thread && !scene->kills_server)
        peer_barrier(&end.peer);
    vd_smbd_close(end.conn);
    vd_worker_destroy(end.worker);
    if (!scene->kills_server)
        peer_join(&end.peer);
}

struct vd_smbd_info info_of(struct vd_smbd_conn *conn)
{
    struct vd_smbd_info info = {.size = sizeof(info)};
    assert_status(vd_smbd_query(conn, &info), 0);
    return info;
}

void send_pattern(struct vd_smbd_conn *conn, size_t len, uint64_t seed)
{
    void *bytes = malloc(len);
    pattern_fill(bytes, len, seed);
    assert_status(vd_smbd_send(conn, bytes, len, patience_ms()), 0);
    free(bytes);
}

uint32_t recv_pattern(struct vd_smbd_conn *conn, size_t len, uint64_t seed)
{
    struct vd_smbd_message *message;
    assert_status(vd_smbd_recv(conn, &message, patience_ms()), 0);
    assert_int_equal(message->len, len);
    assert_pattern(message->data, len, seed);
    const uint32_t invalidated = message->invalidated;
    vd_smbd_message_free(message);
    return invalidated;
}

int await_end(struct vd_smbd_conn *conn)
{
    struct vd_smbd_message *message;
    const int status = vd_smbd_recv(conn, &message, patience_ms());
    assert_that(status < 0 && status != -EAGAIN);
    assert_status(info_of(conn).status, status);
    return status;
}

void negotiate_by_hand(struct vd_smbd_conn *conn, uint16_t credits, uint32_t receive_size)
{
    const struct vd_smbd_request request = {VD_SMBD_VERSION, VD_SMBD_VERSION, 0, credits, 1364, receive_size, MIB};
    struct vd_smbd_response response;
    assert_status(vd_smbd_negotiate(conn, &request, &response, patience_ms()), 0);
    assert_int_equal(response.status, 0);
}

void grant_by_hand(struct vd_smbd_conn *conn, uint16_t credits, uint16_t flags)
{
    for (unsigned i = 0; i < credits; i++)
        assert_status(vd_smbd_post_receive(conn), 0);
    const struct vd_smbd_transfer header = {
        .credits_requested = info_of(conn).request.credits_requested, .credits_granted = credits, .flags = flags};
    assert_status(vd_smbd_send_transfer(conn, &header, NULL, 0, patience_ms()), 0);
}
