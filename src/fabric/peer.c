/* SPDX-License-Identifier: BSD-2-Clause */
/* The table of peers, and the order in which transmits reach each. */
#include "endpoint.h"

#include <stdlib.h>
#include <utlist.h>

/*
 * An inject has no completion, so its caller may not make progress again for long. For this long after dialling it is
 * told to retry, and so leaves during its call if the peer answers. After that it waits here instead of in the caller.
 */
#define INJECT_RETRY_US 250000

struct vf_peer *vf_peer_named(struct vf_ep *ep, const struct vf_name *name)
{
    struct vf_key key;
    struct vf_peer *peer;
    vf_name_encode(name, &key);
    HASH_FIND(hh, ep->peers, &key, sizeof(key), peer);
    if (peer)
        return peer;
    peer = malloc(sizeof(*peer));
    if (!peer)
        return NULL;
    /* A name gets its token when its endpoint starts to listen. */
    *peer = (struct vf_peer){
        .source = ++ep->last_source, .addr = FI_ADDR_NOTAVAIL, .known = vf_name_has_token(name), .key = key};
    HASH_ADD(hh, ep->peers, key, sizeof(key), peer);
    if (peer->hh.tbl)
        return peer;
    free(peer);
    return NULL;
}

static bool grow_table(struct vf_ep *ep)
{
    const size_t size = ep->av->capacity;
    struct vf_peer **table = reallocarray(ep->table, size, sizeof(*table));
    if (!table)
        return false;
    memset(table + ep->table_size, 0, (size - ep->table_size) * sizeof(*table));
    ep->table = table;
    ep->table_size = size;
    return true;
}

int vf_peer_at(struct vf_ep *ep, fi_addr_t addr, struct vf_peer **out)
{
    *out = vf_peer_in_table(ep, addr);
    if (*out)
        return 0;
    if (!ep->enabled)
        return -FI_EOPBADSTATE;
    const struct vf_key *key = vf_av_key(ep->av, addr);
    struct vf_name name;
    if (!key || vf_name_decode(key, sizeof(*key), &name) < 0)
        return -FI_EINVAL;
    if (addr >= ep->table_size && !grow_table(ep))
        return -FI_ENOMEM;
    struct vf_peer *peer = vf_peer_named(ep, &name);
    if (!peer)
        return -FI_ENOMEM;
    peer->slots++;
    *out = ep->table[addr] = peer;
    return 0;
}

void vf_peer_release(struct vf_ep *ep, struct vf_peer *peer)
{
    if (peer->slots > 0 || peer->links)
        return;
    HASH_DELETE(hh, ep->peers, peer);
    free(peer);
}

void vf_peer_forget(struct vf_ep *ep, fi_addr_t addr)
{
    struct vf_peer *peer = vf_peer_in_table(ep, addr);
    if (!peer)
        return;
    ep->table[addr] = NULL;
    peer->addr = FI_ADDR_NOTAVAIL;
    peer->slots--;
    vf_peer_release(ep, peer);
}

void vf_peer_free_all(struct vf_ep *ep)
{
    struct vf_peer *peer = ep->peers;
    HASH_CLEAR(hh, ep->peers);
    for (struct vf_peer *next_peer; peer; peer = next_peer) {
        for (struct vf_link *link = peer->links, *next; link; link = next) {
            next = link->next;
            free(link);
        }
        next_peer = peer->hh.next;
        free(peer);
    }
    free(ep->table);
}

fi_addr_t vf_peer_source_addr(struct vf_ep *ep, struct vd_conn *conn)
{
    if (!conn || !(ep->caps & FI_SOURCE))
        return FI_ADDR_NOTAVAIL;
    struct vf_peer *peer = ((struct vf_link *)vd_conn_context(conn))->peer;
    if (peer->addr != FI_ADDR_NOTAVAIL)
        return peer->addr;
    /* Keep the answer only if it is in the table, where its removal from the vector will be noticed. */
    const fi_addr_t addr = vf_av_find(ep->av, &peer->key);
    struct vf_peer *same;
    if (vf_peer_at(ep, addr, &same) == 0)
        peer->addr = addr;
    return addr;
}

/* Any other failure to post means that the connection has ended. */
static bool is_about_the_call(int rc)
{
    return rc == -EAGAIN || rc == -EINVAL || rc == -EMSGSIZE || rc == -ENOMEM || rc == -EOPNOTSUPP;
}

/* Posts @op on the link that is up. Returns 0, an error about the call, or -ENOTCONN. */
static int post(struct vf_ep *ep, struct vf_peer *peer, struct vf_op *op)
{
    const bool takes_steps = op->request.atomic && vf_atomic_takes_steps(op->request.atomic);
    const int rc = vf_op_post(ep, op, peer->out->conn);
    if (rc != 0 && !is_about_the_call(rc)) {
        vf_link_broken(peer->out);
        return -ENOTCONN;
    }
    if (rc == 0 && takes_steps) {
        peer->stepping = op;
        peer->ready = NULL;
    }
    return rc;
}

static struct vf_op *take_first(struct vf_ep *ep, struct vf_peer *peer)
{
    struct vf_op *op = peer->waiting;
    DL_DELETE(peer->waiting, op);
    ep->waiting_injects -= !!(op->request.flags & VF_UNREPORTED);
    return op;
}

static void put_first(struct vf_ep *ep, struct vf_peer *peer, struct vf_op *op)
{
    DL_PREPEND(peer->waiting, op);
    ep->waiting_injects += !!(op->request.flags & VF_UNREPORTED);
}

void vf_peer_fail_waiting(struct vf_ep *ep, struct vf_peer *peer, int status)
{
    while (peer->waiting)
        vf_op_finish(ep, take_first(ep, peer), status);
}

void vf_peer_drain(struct vf_ep *ep, struct vf_peer *peer)
{
    int rc = 0;
    while (peer->waiting && peer->out && !peer->stepping && rc != -EAGAIN) {
        struct vf_op *op = take_first(ep, peer);
        rc = post(ep, peer, op);
        if (rc == -EAGAIN || rc == -ENOTCONN)
            put_first(ep, peer, op);
        else if (rc != 0)
            vf_op_finish(ep, op, rc);
    }
    if (peer->waiting && !vf_link_any_alive(peer) && (rc = vf_link_dial(ep, peer)) != 0)
        vf_peer_fail_waiting(ep, peer, rc);
    peer->ready = peer->out && !peer->waiting && !peer->stepping ? peer->out->conn : NULL;
}

static bool inject_should_retry(struct vf_ep *ep, struct vf_peer *peer)
{
    if (peer->out || peer->waiting || ep->domain->automatic)
        return false;
    const int64_t now = vf_now_us();
    if (vf_link_any_alive(peer))
        return now - peer->dialled_us < INJECT_RETRY_US;
    /* A dial that has just failed is not repeated for it: queued, it gets an error entry from the next. */
    return now - peer->dialled_us > INJECT_RETRY_US && vf_link_dial(ep, peer) == 0;
}

static int post_or_queue(struct vf_ep *ep, struct vf_peer *peer, struct vf_op *op)
{
    if (op->request.key > UINT32_MAX) { /* cut to 32 bits, it might name a region */
        vf_op_finish(ep, op, -EACCES);
        return 0;
    }
    const int rc = peer->ready ? post(ep, peer, op) : -ENOTCONN;
    if (rc != -ENOTCONN)
        return rc;
    const bool inject = op->request.flags & VF_UNREPORTED;
    if (inject && inject_should_retry(ep, peer))
        return -FI_EAGAIN;
    if (peer->out && peer->waiting && !peer->stepping) /* the engine is pushing back */
        return -FI_EAGAIN;
    DL_APPEND(peer->waiting, op);
    ep->waiting_injects += inject;
    vf_peer_drain(ep, peer);
    return 0;
}

ssize_t vf_peer_refused(struct vf_ep *ep, struct vf_peer *peer, int rc)
{
    if (is_about_the_call(rc))
        return rc == -EAGAIN ? vf_ep_try_later(ep) : rc;
    vf_link_broken(peer->out); /* so the next try takes another connection, or fails with an entry */
    return -FI_EAGAIN;
}

ssize_t vf_peer_submit(struct vf_ep *ep, fi_addr_t addr, const struct vf_request *request)
{
    if (request->iov_count > VF_IOV_LIMIT)
        return -FI_EINVAL;
    if (request->flags & FI_INJECT && vf_iov_len(request->iov, request->iov_count) > VF_INJECT_SIZE)
        return -FI_EMSGSIZE;
    struct vf_peer *peer;
    int rc = vf_peer_at(ep, addr, &peer);
    if (rc != 0)
        return rc;
    struct vf_op *op = vf_cq_full(ep->tx.cq) ? NULL : vf_op_new(&ep->ops, request);
    if (!op)
        return vf_ep_try_later(ep);
    op->peer = peer;
    rc = post_or_queue(ep, peer, op);
    if (rc != 0)
        vf_op_free(&ep->ops, op);
    return rc == -FI_EAGAIN ? vf_ep_try_later(ep) : rc;
}

void vf_peer_transmitted(struct vf_ep *ep, struct vf_op *op, const struct vd_completion *done)
{
    struct vf_peer *peer = op->peer;
    const bool was_stepping = peer->stepping == op;
    if (done->status == 0 && op->request.atomic && !vf_atomic_advance(&op->atomic, done->imm))
        put_first(ep, peer, op);
    else
        vf_op_finish(ep, op, done->status);
    if (was_stepping) {
        peer->stepping = NULL;
        vf_peer_drain(ep, peer);
    }
}
