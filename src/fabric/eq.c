/* SPDX-License-Identifier: BSD-2-Clause */
/* Event queues. The provider has no events of its own, so they carry only what the application writes. */
#include "waitable.h"

#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>
#include <utlist.h>

#define DEFAULT_SIZE 1024

struct event {
    struct event *prev, *next;
    uint32_t type;
    size_t len;
    uint8_t bytes[];
};

struct eq {
    struct fid_eq fid;
    struct vf_fabric *fabric;
    pthread_mutex_t lock;
    struct event *events;
    size_t count, size;
    int fd; /* readable while there are events; -1 with FI_WAIT_NONE */
};

static ssize_t take(struct eq *eq, uint32_t *type, void *buf, size_t len, uint64_t flags)
{
    struct event *event = eq->events;
    if (!event)
        return -FI_EAGAIN;
    if (len < event->len)
        return -FI_ETOOSMALL;
    len = event->len;
    *type = event->type;
    memcpy(buf, event->bytes, len);
    if (flags & FI_PEEK)
        return (ssize_t)len;
    DL_DELETE(eq->events, event);
    free(event);
    eventfd_t ignored;
    if (--eq->count == 0 && eq->fd >= 0)
        eventfd_read(eq->fd, &ignored);
    return (ssize_t)len;
}

static ssize_t eq_read(struct fid_eq *fid, uint32_t *type, void *buf, size_t len, uint64_t flags)
{
    struct eq *eq = (struct eq *)fid;
    pthread_mutex_lock(&eq->lock);
    const ssize_t rc = take(eq, type, buf, len, flags);
    pthread_mutex_unlock(&eq->lock);
    return rc;
}

static ssize_t eq_readerr(struct fid_eq *fid, struct fi_eq_err_entry *buf, uint64_t flags)
{
    return -FI_EAGAIN;
}

static ssize_t eq_write(struct fid_eq *fid, uint32_t type, const void *buf, size_t len, uint64_t flags)
{
    struct eq *eq = (struct eq *)fid;
    struct event *event = malloc(sizeof(*event) + len);
    if (!event)
        return -FI_ENOMEM;
    *event = (struct event){.type = type, .len = len};
    memcpy(event->bytes, buf, len);
    pthread_mutex_lock(&eq->lock);
    const bool full = eq->count == eq->size;
    if (full) {
        free(event);
    } else {
        DL_APPEND(eq->events, event);
        if (eq->count++ == 0 && eq->fd >= 0)
            eventfd_write(eq->fd, 1);
    }
    pthread_mutex_unlock(&eq->lock);
    return full ? -FI_EAGAIN : (ssize_t)len;
}

static ssize_t eq_sread(struct fid_eq *fid, uint32_t *type, void *buf, size_t len, int timeout, uint64_t flags)
{
    struct pollfd wait = {.fd = ((struct eq *)fid)->fd, .events = POLLIN};
    if (wait.fd < 0)
        return -FI_EINVAL;
    const int64_t start = vf_now_us();
    for (;;) {
        const ssize_t rc = eq_read(fid, type, buf, len, flags);
        const int64_t left = timeout - (vf_now_us() - start) / 1000;
        if (rc != -FI_EAGAIN || (timeout >= 0 && left <= 0) || poll(&wait, 1, timeout < 0 ? -1 : (int)left) < 0)
            return rc;
    }
}

static const char *eq_strerror(struct fid_eq *fid, int prov_errno, const void *err_data, char *buf, size_t len)
{
    return vf_strerror(prov_errno, buf, len);
}

int vf_eq_trywait(struct fid *fid)
{
    struct eq *eq = (struct eq *)fid;
    if (eq->fd < 0)
        return -FI_EINVAL;
    pthread_mutex_lock(&eq->lock);
    const int rc = eq->count ? -FI_EAGAIN : 0;
    pthread_mutex_unlock(&eq->lock);
    return rc;
}

static int eq_control(struct fid *fid, int command, void *arg)
{
    return vf_wait_control(((struct eq *)fid)->fd, command, arg);
}

static int eq_close(struct fid *fid)
{
    struct eq *eq = (struct eq *)fid;
    for (struct event *event = eq->events, *next; event; event = next) {
        next = event->next;
        free(event);
    }
    if (eq->fd >= 0)
        close(eq->fd);
    pthread_mutex_destroy(&eq->lock);
    eq->fabric->users--;
    free(eq);
    return 0;
}

static struct fi_ops eq_fid_ops = VF_FID_OPS(eq_close, VF_UNSUPPORTED, eq_control);

static struct fi_ops_eq eq_ops = {
    .size = sizeof(eq_ops),
    .read = eq_read,
    .readerr = eq_readerr,
    .write = eq_write,
    .sread = eq_sread,
    .strerror = eq_strerror,
};

int vf_eq_open(struct fid_fabric *fabric, struct fi_eq_attr *attr, struct fid_eq **out, void *context)
{
    if (!vf_wait_supported(attr->wait_obj))
        return -FI_ENOSYS;
    struct eq *eq = calloc(1, sizeof(*eq));
    if (!eq)
        return -FI_ENOMEM;
    eq->fd = attr->wait_obj == FI_WAIT_NONE ? -1 : eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (eq->fd < 0 && attr->wait_obj != FI_WAIT_NONE) {
        const int rc = -errno;
        free(eq);
        return rc;
    }
    eq->fid = (struct fid_eq){{FI_CLASS_EQ, context, &eq_fid_ops}, &eq_ops};
    eq->fabric = (struct vf_fabric *)fabric;
    eq->size = attr->size > DEFAULT_SIZE ? attr->size : DEFAULT_SIZE;
    pthread_mutex_init(&eq->lock, NULL);
    eq->fabric->users++;
    *out = &eq->fid;
    return 0;
}
