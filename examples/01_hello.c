/* SPDX-License-Identifier: BSD-2-Clause */
/* One message. `01_hello ADDRESS` waits for it and prints it; `01_hello ADDRESS TEXT` sends it. */
#include <err.h>
#include <stdio.h>
#include <string.h>
#include <viaduct.h>

static void check(int status)
{
    if (status < 0)
        errx(1, "%s", vd_strerror(status));
}

/* Waits for the next completion of kind @op. */
static struct vd_completion await(struct vd_worker *worker, enum vd_op op)
{
    struct vd_completion done = {0};
    while (done.op != op)
        vd_wait(worker, &done, 1, VD_FOREVER);
    check(done.status);
    return done;
}

int main(int argc, char **argv)
{
    struct vd_worker *worker;
    struct vd_listener *listener;
    struct vd_conn *conn;
    char text[256];
    if (argc < 2)
        errx(2, "usage: 01_hello ADDRESS [TEXT]");
    check(vd_worker_create(NULL, &worker));
    if (argc == 2) {
        check(vd_listen(worker, argv[1], NULL, &listener));
        conn = await(worker, VD_OP_REQUEST).conn;
        check(vd_accept(conn, NULL));
        check(vd_recv(conn, text, sizeof(text), NULL));
        printf("%.*s\n", (int)await(worker, VD_OP_RECV).len, text);
    } else {
        check(vd_connect(worker, argv[1], NULL, &conn));
        check(vd_send(conn, argv[2], strlen(argv[2]), NULL));
        await(worker, VD_OP_SEND);
    }
    vd_worker_destroy(worker);
    return 0;
}
