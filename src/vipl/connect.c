/* SPDX-License-Identifier: BSD-2-Clause */
/* Connecting a VI, as client, server or peer, and the engine's news of its connection. */
#include "vi.h"

#include <errno.h>
#include <stdio.h>

#define REQUEST_GRACE_MS 1000
#define HOST_TEXT_MAX sizeof("255.255.255.255:65535")

/*
 * The private data of a connect or accept: what VIPL shows of the other end and the engine does not carry. It is a wire
 * format, which docs/vipl.md gives.
 */
struct greeting {
    uint8_t rights; /* VD_REMOTE_READ, VD_REMOTE_WRITE */
    uint8_t host[HOST_LEN];
};
_Static_assert(sizeof(struct greeting) == 7 && offsetof(struct greeting, host) == 1, "the layout is on the wire");
_Static_assert(VD_REMOTE_READ == 0x01 && VD_REMOTE_WRITE == 0x02, "the rights are on the wire");

/* A VipConnectWait() in progress. */
struct connect_wait {
    LIST_ENTRY(connect_wait) link;
    uintptr_t number; /* its context in the listener: a request may be reported after it has given up */
    struct request *request;
    struct waiters waiters;
};

/* A VIP_CONN_HANDLE. */
struct request {
    struct handle handle;
    struct vd_conn *conn;
};

/* ---- Between VIPL's terms and the engine's ---- */

static const VIP_RELIABILITY_LEVEL levels[] = {
    [VD_RELIABLE_DELIVERY] = VIP_SERVICE_RELIABLE_DELIVERY,
    [VD_RELIABLE_RECEPTION] = VIP_SERVICE_RELIABLE_RECEPTION,
    [VD_UNRELIABLE] = VIP_SERVICE_UNRELIABLE,
};

static struct vd_conn_opts conn_opts(const struct vi *vi, struct session *session, struct greeting *greeting)
{
    const struct nic *nic = vi->handle.nic;
    struct vd_conn_opts opts = {
        .size = sizeof(opts),
        .flags = VD_CONN_STRICT,
        .context = session,
        .private_data = greeting,
        .private_len = sizeof(*greeting),
        .protection = ptag_protection(nic, vi->ptag, &vi->attributes),
        .qos = (uint32_t)(uintptr_t)vi->attributes.QoS,
        .max_len = vi->attributes.MaxTransferSize,
    };
    while (opts.reliability < VD_UNRELIABLE && levels[opts.reliability] != vi->attributes.ReliabilityLevel)
        opts.reliability++;
    greeting->rights = ~opts.protection.deny & (VD_REMOTE_READ | VD_REMOTE_WRITE);
    memcpy(greeting->host, nic->host, HOST_LEN);
    return opts;
}

static struct vd_conn_info conn_info(struct vd_conn *conn)
{
    struct vd_conn_info info = {.size = sizeof(info)};
    vd_conn_query(conn, &info);
    return info;
}

static struct greeting peer_greeting(const struct vd_conn_info *info)
{
    struct greeting greeting = {0};
    if (info->private_len >= sizeof(greeting))
        memcpy(&greeting, info->private_data, sizeof(greeting));
    return greeting;
}

static VIP_VI_ATTRIBUTES peer_attributes(const struct vd_conn_info *info)
{
    const unsigned rights = peer_greeting(info).rights;
    return (VIP_VI_ATTRIBUTES){
        .ReliabilityLevel = info->reliability <= VD_UNRELIABLE ? levels[info->reliability] : 0,
        .MaxTransferSize = info->max_len,
        .QoS = (void *)(uintptr_t)info->qos,
        .EnableRdmaWrite = (rights & VD_REMOTE_WRITE) != 0,
        .EnableRdmaRead = (rights & VD_REMOTE_READ) != 0,
    };
}

/* What a failed connect or accept of @vi returns. vi->peer has the other end's attributes if they differ. */
static VIP_RETURN failure_code(const struct vi *vi, int status)
{
    switch (status) {
    case -ECONNREFUSED: /* no VIPL program on that host is listening yet */
    case -ENXIO:
        return VIP_NO_MATCH;
    case -EPERM:
    case -EKEYREJECTED:
        return VIP_REJECT;
    case -ETIMEDOUT:
        return VIP_TIMEOUT;
    case -EPROTOTYPE: {
        const VIP_RETURN differs = attributes_compare(&vi->attributes, &vi->peer);
        return differs != VIP_SUCCESS ? differs : VIP_INVALID_RELIABILITY_LEVEL; /* it is not VD_CONN_STRICT */
    }
    case -ENOMEM:
    case -ENOSPC:
    case -ENOBUFS:
    case -EMFILE:
    case -ENFILE:
    case -EBUSY:
        return VIP_ERROR_RESOURCE;
    default:
        return VIP_NOT_REACHABLE;
    }
}

static bool is_address(const VIP_NET_ADDRESS *address)
{
    return address && address->HostAddressLen == HOST_LEN && address->DiscriminatorLen <= VD_DISCRIMINATOR_MAX;
}

static bool is_local_address(const struct nic *nic, VIP_NET_ADDRESS *address)
{
    return is_address(address) && memcmp(address_bytes(address), nic->host, HOST_LEN) == 0;
}

static void host_text(const uint8_t *host, uint16_t port, char text[HOST_TEXT_MAX])
{
    snprintf(text, HOST_TEXT_MAX, "%u.%u.%u.%u:%u", host[0], host[1], host[2], host[3], port);
}

static uint16_t host_port(const uint8_t *host)
{
    return (uint16_t)(host[4] << 8 | host[5]);
}

static bool nic_listen(struct nic *nic)
{
    if (nic->listener)
        return true;
    char text[HOST_TEXT_MAX];
    host_text(nic->host, 0, text);
    const struct vd_listen_opts opts = {.size = sizeof(opts), .flags = VD_LISTEN_NAMED};
    if (vd_listen(nic->worker, text, &opts, &nic->listener) != 0)
        log_line("cannot listen on %s: %s", text, vd_worker_error(nic->worker));
    return nic->listener != NULL;
}

/* ---- News ---- */

static void on_request(struct nic *nic, const struct vd_completion *news)
{
    struct connect_wait *wait = LIST_FIRST(&nic->connect_waits);
    while (wait && wait->number != (uintptr_t)news->context)
        wait = LIST_NEXT(wait, link);
    struct request *request = wait ? handle_create(nic, KIND_REQUEST, sizeof(*request)) : NULL;
    if (request) {
        request->conn = news->conn;
        wait->request = request;
    } else {
        vd_reject(news->conn, NULL, 0);
    }
    if (wait)
        wake(nic, &wait->waiters);
}

static void on_connect(struct vi *vi, int status)
{
    const struct vd_conn_info info = conn_info(vi->conn);
    vi->peer = peer_attributes(&info);
    vi->outcome = status == 0 ? VIP_SUCCESS : failure_code(vi, status);
    if (status == 0) {
        vi->state = VIP_STATE_CONNECTED;
        wake(vi->handle.nic, &vi->waiters);
        return;
    }
    if (vi->outcome != VIP_NO_MATCH)
        log_line("VI %p: cannot connect: %s", (void *)vi, info.error);
    vi_hang_up(vi);
}

static void on_refused(struct vi *vi, const struct vd_completion *news)
{
    if (news->status == -ENOBUFS)
        vi_raise(vi, VIP_ERROR_RECVQ_EMPTY, NULL,
                 news->imm == VD_OP_PUT ? VIP_STATUS_OP_REMOTE_RDMA_WRITE : VIP_STATUS_OP_RECEIVE);
    else if (news->imm == VD_OP_PUT)
        vi_raise(vi, VIP_ERROR_RDMAW_PROT, NULL, VIP_STATUS_OP_REMOTE_RDMA_WRITE);
    else if (news->imm == VD_OP_GET)
        vi_raise(vi, VIP_ERROR_RDMAR_PROT, NULL, VIP_STATUS_OP_RDMA_READ);
}

static void on_close(struct nic *nic, struct session *session)
{
    if (session->vi)
        session->vi->session = NULL;
    LIST_REMOVE(session, link);
    free(session);
    nic->hang_ups--;
    wake(nic, &nic->flushed);
}

void connection_news(struct nic *nic, const struct vd_completion *news)
{
    if (news->op == VD_OP_REQUEST) {
        on_request(nic, news);
        return;
    }
    struct session *session = news->context;
    struct vi *vi = session->vi;
    if (news->op == VD_OP_CLOSE)
        on_close(nic, session);
    if (!vi)
        return;
    if (news->op == VD_OP_CONNECT && vi->conn)
        on_connect(vi, news->status);
    else if (news->op == VD_OP_DISCONNECT)
        vi_break(vi);
    else if (news->op == VD_OP_REFUSED)
        on_refused(vi, news);
    vi_advance(vi);
}

static void reject(struct request *request)
{
    vd_reject(request->conn, NULL, 0);
    handle_destroy(&request->handle, KIND_REQUEST);
}

void connections_release(struct nic *nic)
{
    while (!LIST_EMPTY(&nic->objects[KIND_REQUEST]))
        reject((struct request *)LIST_FIRST(&nic->objects[KIND_REQUEST]));
    for (struct session *next = LIST_FIRST(&nic->sessions); next;) {
        struct session *session = next;
        next = LIST_NEXT(session, link);
        free(session);
    }
}

/* ---- Either side ---- */

/* The engine gets the receives before the lock is let go, since a message may come right behind the set-up. */
static void begin(struct vi *vi, struct session *session, struct vd_conn *conn)
{
    *session = (struct session){.conn = conn, .vi = vi};
    LIST_INSERT_HEAD(&vi->handle.nic->sessions, session, link);
    vi->session = session;
    vi->conn = conn;
    vi->source = vd_conn_source(conn);
    vi->state = VIP_STATE_CONNECT_PENDING;
    vi->peer_to_peer = false;
    vi_advance(vi);
}

/* The engine keeps the time-out. */
static VIP_RETURN await_outcome(struct vi *vi)
{
    while (vi->state == VIP_STATE_CONNECT_PENDING)
        if (nic_wait(vi->handle.nic, &vi->waiters, NEVER) != VIP_SUCCESS)
            return VIP_INVALID_PARAMETER;
    return vi->outcome;
}

/* ---- The server ---- */

static VIP_RETURN await_request(struct nic *nic, struct connect_wait *wait, VIP_ULONG timeout)
{
    VIP_RETURN result = nic_wait(nic, &wait->waiters, deadline_after(timeout));
    if (result == VIP_TIMEOUT && vd_listener_remove(nic->listener, (void *)wait->number) != 0)
        result = nic_wait(nic, &wait->waiters, deadline_after(REQUEST_GRACE_MS)); /* one came at the last moment */
    return result == VIP_SUCCESS && !wait->request ? VIP_ERROR_RESOURCE : result;
}

VIP_RETURN VipConnectWait(VIP_NIC_HANDLE NicHandle, VIP_NET_ADDRESS *LocalAddr, VIP_ULONG Timeout,
                          VIP_NET_ADDRESS *RemoteAddr, VIP_VI_ATTRIBUTES *RemoteViAttribs, VIP_CONN_HANDLE *ConnHandle)
{
    struct nic *nic = RemoteAddr && RemoteViAttribs && ConnHandle ? nic_enter(NicHandle, KIND_NIC) : NULL;
    if (!nic)
        return VIP_INVALID_PARAMETER;
    if (!is_local_address(nic, LocalAddr))
        return nic_leave(nic, VIP_INVALID_PARAMETER);
    struct connect_wait wait = {.number = ++nic->connect_wait_count};
    if (!nic_listen(nic) || vd_listener_add(nic->listener, address_bytes(LocalAddr) + HOST_LEN,
                                            LocalAddr->DiscriminatorLen, VD_ENTRY_ONCE, (void *)wait.number) != 0)
        return nic_leave(nic, VIP_ERROR_RESOURCE);
    LIST_INSERT_HEAD(&nic->connect_waits, &wait, link);
    const VIP_RETURN result = await_request(nic, &wait, Timeout);
    LIST_REMOVE(&wait, link);
    if (result != VIP_SUCCESS)
        return nic_leave(nic, result);

    const struct vd_conn_info info = conn_info(wait.request->conn);
    const struct greeting greeting = peer_greeting(&info);
    RemoteAddr->HostAddressLen = HOST_LEN;
    RemoteAddr->DiscriminatorLen = (VIP_UINT16)info.peer_discriminator_len;
    memcpy(address_bytes(RemoteAddr), greeting.host, HOST_LEN);
    if (info.peer_discriminator_len > 0)
        memcpy(address_bytes(RemoteAddr) + HOST_LEN, info.peer_discriminator, info.peer_discriminator_len);
    *RemoteViAttribs = peer_attributes(&info);
    *ConnHandle = wait.request;
    return nic_leave(nic, VIP_SUCCESS);
}

static VIP_RETURN accept_request(struct request *request, struct vi *vi)
{
    if (vi->state != VIP_STATE_IDLE)
        return VIP_INVALID_STATE;
    struct session *session = malloc(sizeof(*session));
    if (!session)
        return VIP_ERROR_RESOURCE;
    struct greeting greeting;
    const struct vd_conn_opts opts = conn_opts(vi, session, &greeting);
    const int status = vd_accept(request->conn, &opts);
    if (status != 0) {
        free(session);
        const struct vd_conn_info info = conn_info(request->conn);
        vi->peer = peer_attributes(&info);
        return failure_code(vi, status);
    }
    begin(vi, session, request->conn);
    handle_destroy(&request->handle, KIND_REQUEST);
    const VIP_RETURN result = await_outcome(vi);
    /* To the server, a client that has given up or died is one that timed out. */
    return result == VIP_NOT_REACHABLE || result == VIP_NO_MATCH || result == VIP_REJECT ? VIP_TIMEOUT : result;
}

VIP_RETURN VipConnectAccept(VIP_CONN_HANDLE ConnHandle, VIP_VI_HANDLE ViHandle)
{
    struct nic *nic = nic_enter(ConnHandle, KIND_REQUEST);
    if (!nic)
        return VIP_INVALID_PARAMETER;
    return nic_leave(nic,
                     nic_owns(nic, ViHandle, KIND_VI) ? accept_request(ConnHandle, ViHandle) : VIP_INVALID_PARAMETER);
}

VIP_RETURN VipConnectReject(VIP_CONN_HANDLE ConnHandle)
{
    struct nic *nic = nic_enter(ConnHandle, KIND_REQUEST);
    if (!nic)
        return VIP_INVALID_PARAMETER;
    reject(ConnHandle);
    return nic_leave(nic, VIP_SUCCESS);
}

/* ---- The client, and peers ---- */

static VIP_RETURN dial(struct vi *vi, VIP_NET_ADDRESS *local, VIP_NET_ADDRESS *remote, VIP_ULONG timeout, bool as_peer)
{
    struct nic *nic = vi->handle.nic;
    if (!is_local_address(nic, local) || !is_address(remote) || timeout == 0)
        return VIP_INVALID_PARAMETER;
    if (vi->state != VIP_STATE_IDLE)
        return VIP_INVALID_STATE;
    const uint8_t *host = address_bytes(remote);
    char text[HOST_TEXT_MAX];
    host_text(host, host_port(host), text);
    if (host_is_loopback(nic->host) && !host_is_loopback(host)) {
        log_line("%s reaches this host only, not %s: set VIADUCT_IFACE", nic->name, text);
        return VIP_NOT_REACHABLE;
    }
    struct session *session = !as_peer || nic_listen(nic) ? malloc(sizeof(*session)) : NULL;
    if (!session)
        return VIP_ERROR_RESOURCE;

    struct greeting greeting;
    struct vd_conn_opts opts = conn_opts(vi, session, &greeting);
    opts.flags |= VD_CONN_LOOKUP;
    opts.timeout_ms = timeout > INT32_MAX ? VD_FOREVER : (int32_t)timeout;
    opts.discriminator = host + HOST_LEN;
    opts.discriminator_len = remote->DiscriminatorLen;
    opts.local_discriminator = address_bytes(local) + HOST_LEN;
    opts.local_discriminator_len = local->DiscriminatorLen;
    opts.peer_listener = as_peer ? nic->listener : NULL;
    struct vd_conn *conn;
    const int status = vd_connect(nic->worker, text, &opts, &conn);
    if (status != 0) {
        log_line("cannot connect to %s: %s", text, vd_worker_error(nic->worker));
        free(session);
        return failure_code(vi, status);
    }
    begin(vi, session, conn);
    return VIP_SUCCESS;
}

VIP_RETURN VipConnectRequest(VIP_VI_HANDLE ViHandle, VIP_NET_ADDRESS *LocalAddr, VIP_NET_ADDRESS *RemoteAddr,
                             VIP_ULONG Timeout, VIP_VI_ATTRIBUTES *RemoteViAttribs)
{
    struct vi *vi = ViHandle;
    struct nic *nic = RemoteViAttribs ? nic_enter(vi, KIND_VI) : NULL;
    if (!nic)
        return VIP_INVALID_PARAMETER;
    VIP_RETURN result = dial(vi, LocalAddr, RemoteAddr, Timeout, false);
    if (result == VIP_SUCCESS)
        result = await_outcome(vi);
    if (result == VIP_SUCCESS)
        *RemoteViAttribs = vi->peer;
    return nic_leave(nic, result);
}

VIP_RETURN VipConnectPeerRequest(VIP_VI_HANDLE ViHandle, VIP_NET_ADDRESS *LocalAddr, VIP_NET_ADDRESS *RemoteAddr,
                                 VIP_ULONG Timeout)
{
    struct vi *vi = ViHandle;
    struct nic *nic = nic_enter(vi, KIND_VI);
    if (!nic)
        return VIP_INVALID_PARAMETER;
    VIP_RETURN result = dial(vi, LocalAddr, RemoteAddr, Timeout, true);
    if (result == VIP_NOT_REACHABLE) { /* VipConnectPeerDone() reports it */
        vi->outcome = result;
        result = VIP_SUCCESS;
    }
    if (result == VIP_SUCCESS)
        vi->peer_to_peer = true;
    return nic_leave(nic, result);
}

static VIP_RETURN peer_outcome(struct vi *vi, bool block, VIP_VI_ATTRIBUTES *peer)
{
    struct nic *nic = peer ? nic_enter(vi, KIND_VI) : NULL;
    if (!nic)
        return VIP_INVALID_PARAMETER;
    if (!vi->peer_to_peer)
        return nic_leave(nic, VIP_INVALID_STATE);
    nic_progress(nic);
    if (vi->state == VIP_STATE_CONNECT_PENDING && !block)
        return nic_leave(nic, VIP_NOT_DONE);
    const VIP_RETURN result = await_outcome(vi);
    if (result == VIP_SUCCESS)
        *peer = vi->peer;
    return nic_leave(nic, result);
}

VIP_RETURN VipConnectPeerDone(VIP_VI_HANDLE ViHandle, VIP_VI_ATTRIBUTES *RemoteViAttribs)
{
    return peer_outcome(ViHandle, false, RemoteViAttribs);
}

VIP_RETURN VipConnectPeerWait(VIP_VI_HANDLE ViHandle, VIP_VI_ATTRIBUTES *RemoteViAttribs)
{
    return peer_outcome(ViHandle, true, RemoteViAttribs);
}
