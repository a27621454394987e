/* SPDX-License-Identifier: BSD-2-Clause */
/* The names by which receives select connections, and what becomes of those receives when a name's last one ends. */
#include "vi/incoming.h"

#include <errno.h>

static struct vd_source *find_source(struct vd_engine *engine, uint64_t name)
{
    struct vd_source *source;
    HASH_FIND(hh, engine->sources, &name, sizeof(name), source);
    return source;
}

int vd_source_join(struct vd_conn *conn, uint64_t name)
{
    struct vd_engine *engine = conn->engine;
    if (name & VD_INVENTED_NAME)
        return -EINVAL;
    name = name ? name : conn->source;
    struct vd_source *source = find_source(engine, name);
    if (source) {
        engine->dead_sources -= source->live == 0;
    } else {
        source = calloc(1, sizeof(*source));
        if (!source)
            return -ENOMEM;
        source->name = name;
        HASH_ADD(hh, engine->sources, name, sizeof(name), source);
        if (!source->hh.tbl) {
            free(source);
            return -ENOMEM;
        }
    }
    source->live++;
    source->users++;
    conn->named = source;
    conn->counted = true;
    conn->source = name;
    return 0;
}

uint64_t vd_source_invent(struct vd_engine *engine)
{
    return VD_INVENTED_NAME | ++engine->last_source;
}

void vd_source_end(struct vd_conn *conn, int status)
{
    struct vd_engine *engine = conn->engine;
    struct vd_node receives;
    if (!conn->counted)
        return;
    conn->counted = false;
    if (--conn->named->live > 0)
        return;
    conn->named->status = status;
    engine->dead_sources++;
    engine->live_source = VD_ANY_SOURCE;
    vd_list_init(&receives);
    for (size_t i = 0; i < VD_COUNT(engine->matchers); i++)
        vd_match_take_by_source(vd_whole_matcher_for(engine, i), conn->source, &receives);
    for (struct vd_node *node; (node = vd_list_pop(&receives));)
        vd_receive_fail(engine, vd_receive_of(VD_CONTAINER(node, struct vd_posted, node)), status);
}

void vd_source_leave(struct vd_conn *conn)
{
    struct vd_engine *engine = conn->engine;
    struct vd_source *source = conn->named;
    vd_source_end(conn, -ECANCELED);
    conn->named = NULL;
    if (!source || --source->users > 0)
        return;
    engine->dead_sources--;
    HASH_DEL(engine->sources, source);
    free(source);
}

int vd_source_status(struct vd_engine *engine, uint64_t name)
{
    const struct vd_source *source = find_source(engine, name);
    if (!source)
        return name & VD_INVENTED_NAME ? -ECANCELED : 0; /* no future connection can have a name that we invented */
    if (source->live == 0)
        return source->status;
    engine->live_source = name;
    return 0;
}
