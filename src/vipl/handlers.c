/* SPDX-License-Identifier: BSD-2-Clause */
/* The thread that runs the program's handlers. It is not the one that makes progress, so a handler may block. */
#include "nic.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <strings.h>

static const char *const error_texts[] = {
    [VIP_ERROR_POST_DESC] = "a descriptor is misaligned or outside its region",
    [VIP_ERROR_CONN_LOST] = "the connection is lost",
    [VIP_ERROR_RECVQ_EMPTY] = "a message found no receive",
    [VIP_ERROR_VI_OVERRUN] = "too many descriptors are posted",
    [VIP_ERROR_RDMAW_PROT] = "the peer's RDMA write was refused",
    [VIP_ERROR_RDMAR_PROT] = "the peer's RDMA read was refused",
    [VIP_ERROR_COMP_PROT] = "a descriptor was deregistered while posted",
    [VIP_ERROR_CATASTROPHIC] = "its completion queue has overflowed",
};

void log_line(const char *format, ...)
{
    const char *level = secure_getenv("VIADUCT_LOG");
    char word[8];
    if (!level || sscanf(level, "%7s", word) != 1 || strcasecmp(word, "off") == 0)
        return;
    char line[512];
    va_list args;
    va_start(args, format);
    vsnprintf(line, sizeof(line), format, args);
    va_end(args);
    for (char *c = line; *c; c++)
        if ((unsigned char)*c < ' ' || (unsigned char)*c > '~')
            *c = '?';
    fprintf(stderr, "vipl: %s\n", line);
}

static void notice_free(struct handlers *handlers, struct notice *notice)
{
    if (notice->kind == NOTICE_ERROR)
        handlers->error_count--;
    else
        handlers->notice_count--;
    free(notice);
}

/* Runs the handler of the first notice that is due. It takes the lock held and leaves it free. */
static void deliver(struct nic *nic)
{
    struct handlers *handlers = &nic->handlers;
    struct notice *first = STAILQ_FIRST(&handlers->due);
    struct notice notice = *first;
    void (*on_error)(void *, VIP_ERROR_DESCRIPTOR *) = handlers->on_error;
    void *error_context = handlers->error_context;
    STAILQ_REMOVE_HEAD(&handlers->due, link);
    notice_free(handlers, first);
    nic_unlock(nic);

    if (notice.kind == NOTICE_QUEUE)
        notice.on_descriptor(notice.context, nic, notice.about.ViHandle, notice.about.DescriptorPtr);
    else if (notice.kind == NOTICE_CQ)
        notice.on_entry(notice.context, nic, notice.about.ViHandle, notice.is_recv);
    else if (on_error)
        on_error(error_context, &notice.about);
}

static void *run_handlers(void *arg)
{
    struct nic *nic = arg;
    bool closed = false;
    while (!closed) {
        nic_lock(nic);
        nic->handlers.closed_inside = &closed;
        if (nic->closing) {
            nic_unlock(nic);
            break;
        }
        if (STAILQ_EMPTY(&nic->handlers.due) || nic->exiting) {
            nic_unlock(nic);
            sleep_on(&nic->handlers.work, NEVER);
        } else {
            deliver(nic);
        }
    }
    return NULL;
}

static bool handlers_start(struct nic *nic)
{
    struct handlers *handlers = &nic->handlers;
    if (handlers->started || nic->closing)
        return handlers->started;
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    sem_init(&handlers->work, 0, 0);
    pthread_sigmask(SIG_SETMASK, &all, &before); /* signals are for the program's own threads */
    handlers->started = pthread_create(&handlers->thread, NULL, run_handlers, nic) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return handlers->started;
}

void handlers_stop(struct nic *nic)
{
    struct handlers *handlers = &nic->handlers;
    if (!handlers->started)
        return;
    if (pthread_equal(handlers->thread, pthread_self())) {
        *handlers->closed_inside = true;
        pthread_detach(handlers->thread);
    } else {
        sem_post(&handlers->work);
        pthread_join(handlers->thread, NULL);
    }
}

static void make_due(struct handlers *handlers, struct notice *notice)
{
    if (STAILQ_EMPTY(&handlers->due))
        sem_post(&handlers->work);
    STAILQ_INSERT_TAIL(&handlers->due, notice, link);
}

VIP_RETURN notice_ask(struct nic *nic, struct notices *asked, const struct notice *notice)
{
    if (nic->handlers.notice_count == MAX_NOTICES || !handlers_start(nic))
        return VIP_ERROR_RESOURCE;
    struct notice *copy = malloc(sizeof(*copy));
    if (!copy)
        return VIP_ERROR_RESOURCE;
    *copy = *notice;
    nic->handlers.notice_count++;
    STAILQ_INSERT_TAIL(asked, copy, link);
    return VIP_SUCCESS;
}

void notice_fire(struct nic *nic, struct notices *asked, VIP_VI_HANDLE vi, VIP_DESCRIPTOR *desc, bool is_recv)
{
    struct notice *notice = STAILQ_FIRST(asked);
    STAILQ_REMOVE_HEAD(asked, link);
    notice->about.ViHandle = vi;
    notice->about.DescriptorPtr = desc;
    notice->is_recv = is_recv;
    make_due(&nic->handlers, notice);
}

/* Drops the notices in @list that are about @cq, or all of them if it is NULL. */
static void drop_notices(struct handlers *handlers, struct notices *list, VIP_CQ_HANDLE cq)
{
    struct notice *next = STAILQ_FIRST(list);
    STAILQ_INIT(list);
    while (next) {
        struct notice *notice = next;
        next = STAILQ_NEXT(notice, link);
        if (!cq || (notice->kind == NOTICE_CQ && notice->about.CQHandle == cq))
            notice_free(handlers, notice);
        else
            STAILQ_INSERT_TAIL(list, notice, link);
    }
}

void notices_cancel(struct nic *nic, struct notices *asked, VIP_CQ_HANDLE cq)
{
    drop_notices(&nic->handlers, asked, NULL);
    if (cq)
        drop_notices(&nic->handlers, &nic->handlers.due, cq);
}

void nic_raise(struct nic *nic, VIP_ERROR_DESCRIPTOR error)
{
    struct handlers *handlers = &nic->handlers;
    /* A peer can cause the others without end, but each loss of a connection takes a connect of the program's. */
    const bool room = handlers->error_count < MAX_ERRORS || error.ErrorCode == VIP_ERROR_CONN_LOST;
    struct notice *notice = handlers->on_error && room ? malloc(sizeof(*notice)) : NULL;
    if (!notice) {
        log_line("VI %p: %s", error.ViHandle, error_texts[error.ErrorCode]);
        return;
    }
    *notice = (struct notice){.kind = NOTICE_ERROR, .about = error};
    notice->about.NicHandle = nic;
    handlers->error_count++;
    make_due(handlers, notice);
}

VIP_RETURN VipErrorCallback(VIP_NIC_HANDLE NicHandle, VIP_PVOID Context,
                            void (*Handler)(VIP_PVOID Context, VIP_ERROR_DESCRIPTOR *ErrorDesc))
{
    struct nic *nic = nic_enter(NicHandle, KIND_NIC);
    if (!nic)
        return VIP_INVALID_PARAMETER;
    if (Handler && !handlers_start(nic))
        return nic_leave(nic, VIP_ERROR_RESOURCE);
    nic->handlers.on_error = Handler;
    nic->handlers.error_context = Context;
    return nic_leave(nic, VIP_SUCCESS);
}
