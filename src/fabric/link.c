/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Connecting on first use. Two endpoints that start at once end up with one connection, since over TCP two one-way
 * connections would each need acknowledgements of their own: the endpoint with the higher lot holds the other's request
 * until its own has been answered, and takes that request only if its own fails.
 */
#include "endpoint.h"
#include "host.h"

#include <stdlib.h>
#include <utlist.h>

/* The private data of a request. The name takes 16, 28 or 64 bytes and zeros follow; later versions may add fields. */
struct hello {
    uint8_t token[VF_TOKEN_LEN]; /* the listener's */
    uint8_t lot[VF_LOT_LEN];
    struct vf_key name;
};
_Static_assert(sizeof(struct hello) == 88 && offsetof(struct hello, lot) == 16 && offsetof(struct hello, name) == 24,
               "the layout is on the wire: see docs/mpi.md");
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && AF_INET == 2 && AF_INET6 == 10,
               "a name that is a sockaddr travels as it is, with its family and scope in host order");

static struct vf_link *find(const struct vf_peer *peer, enum vf_link_state state)
{
    struct vf_link *link;
    DL_SEARCH_SCALAR(peer->links, link, state, state);
    return link;
}

bool vf_link_any_alive(const struct vf_peer *peer)
{
    return peer->out || find(peer, VF_LINK_DIALLING) || find(peer, VF_LINK_ACCEPTING);
}

bool vf_link_any_open(const struct vf_peer *peer)
{
    return vf_link_any_alive(peer) || find(peer, VF_LINK_BROKEN) || find(peer, VF_LINK_ENDED);
}

static struct vf_link *link_new(struct vf_peer *peer, struct vd_conn *conn, enum vf_link_state state)
{
    struct vf_link *link = malloc(sizeof(*link));
    if (link) {
        *link = (struct vf_link){.peer = peer, .conn = conn, .state = state};
        DL_APPEND(peer->links, link);
    }
    return link;
}

static void link_free(struct vf_link *link)
{
    DL_DELETE(link->peer->links, link);
    free(link);
}

static void link_close(struct vf_link *link)
{
    link->state = VF_LINK_CLOSING;
    vd_abort(link->conn);
}

static struct vd_conn_opts conn_opts(const struct vf_ep *ep, struct vf_link *link)
{
    uint32_t deny = ep->caps & FI_REMOTE_READ ? 0 : VD_REMOTE_READ;
    if (!(ep->caps & FI_REMOTE_WRITE))
        deny |= VD_REMOTE_WRITE | VD_REMOTE_ATOMIC;
    return (struct vd_conn_opts){.size = sizeof(struct vd_conn_opts),
                                 .flags = VD_CONN_PATIENT,
                                 .context = link,
                                 .source = link->peer->source,
                                 .protection = {.domain = (uintptr_t)ep->domain, .deny = deny}};
}

/* Logs why the connection of @link failed or ended. */
static void log_end(const struct vf_link *link, enum fi_log_level level)
{
    struct vd_conn_info info = {.size = sizeof(info)};
    struct vf_name name;
    char text[VF_NAME_TEXT_MAX];
    if (vd_conn_query(link->conn, &info) == 0 && vf_name_decode(&link->peer->key, VF_NAME_MAX, &name) > 0)
        FI_LOG(&vf_provider, level, FI_LOG_EP_CTRL, "%s: %s\n", vf_name_text(&name, text), info.error);
}

/* ---- Our requests ---- */

static size_t pack_route(const struct vf_ep *ep, const struct vf_name *name, uint8_t *packed)
{
    union vf_sockaddr route[VF_NAME_ADDRS];
    const unsigned count = vf_host_route(ep->interfaces, name, route);
    size_t used = 0;
    for (unsigned i = 0; i < count; i++) {
        size_t size = VD_ADDR_MAX;
        if (vd_addr_from_sockaddr(&route[i].any, VD_LINK_AUTO, packed + used, &size) == 0)
            used += size;
    }
    return used;
}

int vf_link_dial(struct vf_ep *ep, struct vf_peer *peer)
{
    struct vf_name name;
    if (vf_name_decode(&peer->key, sizeof(peer->key), &name) < 0)
        return -EINVAL;
    struct vf_link *link = link_new(peer, NULL, VF_LINK_DIALLING);
    if (!link)
        return -ENOMEM;
    struct hello hello;
    memcpy(hello.token, name.token, sizeof(hello.token));
    memcpy(hello.lot, ep->lot, sizeof(hello.lot));
    vf_name_encode(&ep->name, &hello.name);
    struct vd_conn_opts opts = conn_opts(ep, link);
    opts.private_data = &hello;
    opts.private_len = sizeof(hello);

    uint8_t addrs[VF_NAME_ADDRS * VD_ADDR_MAX];
    const int rc = vd_connect_addrs(ep->worker, addrs, pack_route(ep, &name, addrs), &opts, &link->conn);
    if (rc != 0)
        link_free(link);
    peer->dialled_us = vf_now_us();
    return rc;
}

/* ---- Their requests ---- */

static void turn_down(struct vf_link *link)
{
    vd_reject(link->conn, NULL, 0);
    link_free(link);
}

static bool take_up(struct vf_ep *ep, struct vf_link *link)
{
    const struct vd_conn_opts opts = conn_opts(ep, link);
    link->state = VF_LINK_ACCEPTING;
    if (vd_accept(link->conn, &opts) == 0)
        return true;
    turn_down(link);
    return false;
}

/* Takes the same time wherever the tokens differ. */
static bool admitted(const struct vf_ep *ep, const uint8_t *token)
{
    uint8_t differing = 0;
    for (size_t i = 0; i < VF_TOKEN_LEN; i++)
        differing |= token[i] ^ ep->name.token[i];
    return differing == 0;
}

static bool still_connecting(struct vd_conn *conn)
{
    struct vd_conn_info info = {.size = sizeof(info)};
    return vd_conn_query(conn, &info) == 0 && info.status == -EINPROGRESS;
}

/* Returns the peer that @conn introduces itself as, or NULL if it is not welcome. */
static struct vf_peer *greet(struct vf_ep *ep, struct vd_conn *conn, struct hello *hello)
{
    struct vd_conn_info info = {.size = sizeof(info)};
    struct vf_name name;
    if (vd_conn_query(conn, &info) != 0 || info.private_len < sizeof(*hello))
        return NULL;
    memcpy(hello, info.private_data, sizeof(*hello));
    if (!admitted(ep, hello->token) || vf_name_decode(&hello->name, sizeof(hello->name), &name) < 0)
        return NULL;
    return vf_peer_named(ep, &name);
}

static void on_request(struct vf_ep *ep, struct vd_conn *conn)
{
    struct hello hello;
    struct vf_peer *peer = greet(ep, conn, &hello);
    if (!peer) {
        FI_WARN_SPARSE(&vf_provider, FI_LOG_EP_CTRL, "refused a connection that lacks this endpoint's token\n");
        vd_reject(conn, NULL, 0);
        return;
    }
    struct vf_link *ours = find(peer, VF_LINK_DIALLING), *stale = find(peer, VF_LINK_HELD);
    struct vf_link *theirs = link_new(peer, conn, VF_LINK_HELD);
    const int draw = memcmp(ep->lot, hello.lot, VF_LOT_LEN); /* 0 for a request from ourselves */
    if (stale)
        turn_down(stale);
    if (!theirs)
        vd_reject(conn, NULL, 0);
    else if ((!ours || draw <= 0) && take_up(ep, theirs) && ours && draw < 0 && still_connecting(ours->conn))
        link_close(ours);
    vf_peer_release(ep, peer);
}

/* ---- Outcomes ---- */

static void on_established(struct vf_link *link)
{
    struct vf_peer *peer = link->peer;
    struct vf_link *held = find(peer, VF_LINK_HELD);
    if (held && link->state == VF_LINK_DIALLING)
        turn_down(held);
    link->state = VF_LINK_UP;
    peer->known = true;
    if (!peer->out)
        peer->out = link;
}

static void on_failed(struct vf_ep *ep, struct vf_link *link, int status)
{
    struct vf_peer *peer = link->peer;
    const bool ours = link->state == VF_LINK_DIALLING;
    struct vf_link *held = find(peer, VF_LINK_HELD);
    if (ours && held)
        take_up(ep, held);
    link->state = VF_LINK_BROKEN;
    if (ours && !vf_link_any_alive(peer)) {
        log_end(link, FI_LOG_WARN);
        vf_peer_fail_waiting(ep, peer, status);
    }
    link_close(link);
}

void vf_link_broken(struct vf_link *link)
{
    struct vf_peer *peer = link->peer;
    link->state = VF_LINK_BROKEN;
    if (peer->out != link)
        return;
    peer->out = find(peer, VF_LINK_UP);
    peer->ready = NULL;
}

static bool holds_messages(struct vf_ep *ep, const struct vf_peer *peer)
{
    const struct vd_recv_args plain = {.source = peer->source};
    const struct vd_recv_args tagged = {.flags = VD_TAGGED, .ignore = UINT64_MAX, .source = peer->source};
    struct vd_completion info;
    return ep->claims > 0 || vd_probe(ep->worker, &plain, &info, NULL) == 0 ||
           vd_probe(ep->worker, &tagged, &info, NULL) == 0;
}

/*
 * Closing a connection drops its unreceived messages, so one that ends with some is kept. Each later end looks at two
 * of those, which keeps their number down with no work on the path of a receive.
 */
static void sweep_ended(struct vf_ep *ep)
{
    for (int i = 0; i < 2 && ep->ended; i++) {
        struct vf_link *link = ep->ended;
        DL_DELETE2(ep->ended, link, prev_ended, next_ended);
        if (holds_messages(ep, link->peer))
            DL_APPEND2(ep->ended, link, prev_ended, next_ended);
        else
            link_close(link);
    }
}

static void on_disconnect(struct vf_ep *ep, struct vf_link *link, const struct vd_completion *event)
{
    log_end(link, event->status == -ESHUTDOWN ? FI_LOG_INFO : FI_LOG_WARN);
    vf_link_broken(link);
    sweep_ended(ep);
    if (event->len == 0 && ep->claims == 0) {
        link_close(link);
        return;
    }
    link->state = VF_LINK_ENDED;
    DL_APPEND2(ep->ended, link, prev_ended, next_ended);
}

void vf_link_event(struct vf_ep *ep, const struct vd_completion *event)
{
    if (event->op == VD_OP_REQUEST) {
        on_request(ep, event->conn);
        return;
    }
    struct vf_link *link = event->context;
    struct vf_peer *peer = link->peer;
    if (event->op == VD_OP_CLOSE) {
        link_free(link);
        vf_peer_release(ep, peer);
        return;
    }
    if (link->state == VF_LINK_CLOSING)
        return;
    if (event->op == VD_OP_CONNECT && event->status == 0)
        on_established(link);
    else if (event->op == VD_OP_CONNECT)
        on_failed(ep, link, event->status);
    else if (event->op == VD_OP_DISCONNECT)
        on_disconnect(ep, link, event);
    vf_peer_drain(ep, peer);
}
