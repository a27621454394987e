/* SPDX-License-Identifier: BSD-2-Clause */
/* A listener: the sockets that it holds, and what it waits for. A directory is a listener whose entries are members. */
#ifndef VD_VI_CM_LISTENER_H
#define VD_VI_CM_LISTENER_H

#include "vi/cm/channel.h"
#include "vi/cm/index.h"

#define VD_ENTRIES_MAX 65536

/* One of a listener's addresses, on all of its links. */
struct vd_door {
    struct vd_listener *listener;
    struct vd_addr addr;
    struct vd_link_listener *links[VD_LINK_RDMA + 1]; /* by kind */
};

struct vd_entry {
    struct vd_seat seat;
    struct vd_index_slot slot;
    uint64_t serial; /* rises along the roll, so a listing can go on after entries have gone */
    struct vd_item item;
    bool once;
    void *context; /* the user's for a name, the vd_cm_conn for a peer, and the channel, if any, for an endpoint */
};

struct vd_listener {
    struct vd_seat seat;
    struct vd_cm *cm;
    struct vd_listen_opts opts;
    bool is_directory;
    enum vd_link_kind only;  /* the one link that it takes requests on, or VD_LINK_AUTO */
    enum vd_link_kind named; /* the link that its address was written with */
    struct vd_roll entries;
    struct vd_index names;     /* of the entries */
    struct vd_entry *bookmark; /* where the last page ended, or NULL */
    uint64_t serial;           /* the last one given */
    uint64_t rank;             /* random; see struct vd_handshake */
    struct vd_roll callers;    /* channels that have made no request */
    struct vd_roll requests;   /* connections that wait for the user */
    struct vd_node memberships;
    int mark_fd; /* see vd_local_mark() */
    size_t door_count;
    struct vd_door doors[];
};

/* ---- listener.c ---- */

/* Holds the directory's port at @addr. Returns 0, or an error with the reason in worker->cause. */
int vd_listener_open_directory(struct vd_cm *cm, const struct vd_addr *addr, struct vd_listener **out);
void vd_listener_free(struct vd_listener *listener);

/* Returns 0, -ENOSPC, -ENOMEM or -EMFILE. */
int vd_entry_add(struct vd_listener *listener, const struct vd_item *item, void *context, struct vd_entry **out);
/* NULL is ignored. */
void vd_entry_free(struct vd_entry *entry);
/* Returns the next entry with @name, or with any if that is NULL: the oldest if @entry is NULL. NULL at the end. */
struct vd_entry *vd_entry_after(const struct vd_listener *listener, const struct vd_name *name,
                                const struct vd_entry *entry);

/* ---- doors.c ---- */

/* Binds those of the @count @addrs that this host has. Returns 0, or an error with the reason in worker->cause. */
int vd_doors_open(struct vd_listener *listener, const struct vd_addr *addrs, size_t count);
void vd_doors_close(struct vd_listener *listener);

/* ---- answer.c ---- */

/* The `accepted` of each link listener, whose owner is the door. */
void vd_door_accepted(struct vd_link_listener *source, struct vd_link *link);

/* ---- directory.c ---- */

/* Has @listener listed at each of its addresses, and blocks briefly until it is. Returns 0 or -ENOMEM. */
int vd_directory_join(struct vd_listener *listener);
void vd_directory_leave(struct vd_listener *listener);
/* Takes over @channel, on which a member has sent its first ALIVE. */
void vd_directory_admit(struct vd_listener *directory, struct vd_channel *channel, const struct vd_cm_packet *alive);

#endif
