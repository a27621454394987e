/* SPDX-License-Identifier: BSD-2-Clause */
/* The searches and indexes behind matching. */
#include "vi/match.h"

#include <stdlib.h>

#define SHORT_SEARCH 8 /* entries that are quicker to pass than to index */
#define CHAINS_MIN 64
#define CHAINS_KEPT 1024 /* a larger index is freed once it is empty */
#define CATCH_ALL 0      /* the class that compares nothing */

static void index_init(struct vd_index *index)
{
    index->chains = &index->only;
    index->count = 1;
    vd_list_init(&index->only);
}

static void index_free(struct vd_index *index)
{
    if (index->chains != &index->only)
        free(index->chains);
    index_init(index);
}

/* Empties @index and sizes it for @entries. */
static void index_reset(struct vd_index *index, size_t entries)
{
    size_t count = CHAINS_MIN;
    while (count < entries)
        count *= 2;
    if (count != index->count) {
        index_free(index);
        struct vd_node *chains = calloc(count, sizeof(*chains));
        if (!chains)
            return;
        index->chains = chains;
        index->count = count;
    }
    for (size_t i = 0; i < count; i++)
        vd_list_init(&index->chains[i]);
}

/* True only at powers of two, so a table that could not grow is not rebuilt for every entry. */
static bool is_crowded(const struct vd_index *index, size_t entries)
{
    return entries > index->count && (entries & (entries - 1)) == 0;
}

static uint64_t mix(uint64_t value)
{
    const __uint128_t product = (__uint128_t)value * 0x9e3779b97f4a7c15ULL;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static struct vd_node *chain(const struct vd_matcher *matcher, const struct vd_index *index, uint64_t a, uint64_t b)
{
    return &index->chains[mix(mix(a ^ matcher->seed) + b) & (index->count - 1)];
}

static struct vd_node *class_chain(const struct vd_matcher *matcher, const struct vd_index *index,
                                   const struct vd_match_class *class, uint64_t source, uint64_t tag)
{
    return chain(matcher, index, tag | class->ignore, class->directed ? source : VD_ANY_SOURCE);
}

static bool is_of_class(const struct vd_pattern *pattern, const struct vd_match_class *class)
{
    return class->ignore == pattern->ignore && class->directed == (pattern->source != VD_ANY_SOURCE);
}

static struct vd_match_class class_of(const struct vd_pattern *pattern)
{
    return (struct vd_match_class){.ignore = pattern->ignore, .directed = pattern->source != VD_ANY_SOURCE};
}

void vd_matcher_init(struct vd_matcher *matcher, uint64_t seed)
{
    *matcher = (struct vd_matcher){.seed = seed, .classes[CATCH_ALL].ignore = UINT64_MAX, .class_count = 1};
    vd_list_init(&matcher->fresh);
    vd_list_init(&matcher->indexed);
    vd_list_init(&matcher->held);
    index_init(&matcher->by_key);
    index_init(&matcher->by_source);
    index_init(&matcher->by_context);
    for (size_t i = 0; i < VD_MATCH_VIEWS; i++)
        index_init(&matcher->views[i].index);
}

static void free_posted_indexes(struct vd_matcher *matcher)
{
    index_free(&matcher->by_key);
    index_free(&matcher->by_source);
    index_free(&matcher->by_context);
}

void vd_matcher_free(struct vd_matcher *matcher)
{
    free_posted_indexes(matcher);
    for (size_t i = 0; i < VD_MATCH_VIEWS; i++)
        index_free(&matcher->views[i].index);
}

static unsigned pick_class(struct vd_matcher *matcher, const struct vd_pattern *pattern)
{
    unsigned vacant = CATCH_ALL;
    for (unsigned i = 0; i < matcher->class_count; i++) {
        if (is_of_class(pattern, &matcher->classes[i]))
            return i;
        if (matcher->classes[i].members == 0)
            vacant = i;
    }
    if (vacant == CATCH_ALL && matcher->class_count < VD_MATCH_CLASSES)
        vacant = matcher->class_count++;
    if (vacant != CATCH_ALL)
        matcher->classes[vacant] = class_of(pattern);
    return vacant;
}

static void chain_posted(struct vd_matcher *matcher, struct vd_posted *posted)
{
    const struct vd_pattern *pattern = &posted->pattern;
    const struct vd_match_class *class = &matcher->classes[posted->class];
    vd_list_append(class_chain(matcher, &matcher->by_key, class, pattern->source, pattern->tag), &posted->by_key);
    vd_list_append(chain(matcher, &matcher->by_source, pattern->source, 0), &posted->by_source);
    vd_list_append(chain(matcher, &matcher->by_context, (uintptr_t)posted->context, 0), &posted->by_context);
}

static void index_all_fresh(struct vd_matcher *matcher)
{
    for (struct vd_node *node; (node = vd_list_pop(&matcher->fresh));) {
        struct vd_posted *posted = VD_CONTAINER(node, struct vd_posted, node);
        if (is_crowded(&matcher->by_key, ++matcher->indexed_count)) {
            index_reset(&matcher->by_key, 2 * matcher->indexed_count);
            index_reset(&matcher->by_source, 2 * matcher->indexed_count);
            index_reset(&matcher->by_context, 2 * matcher->indexed_count);
            VD_EACH (old, &matcher->indexed)
                chain_posted(matcher, VD_CONTAINER(old, struct vd_posted, node));
        }
        posted->order = matcher->next_order++;
        posted->class = pick_class(matcher, &posted->pattern);
        matcher->classes[posted->class].members++;
        vd_list_append(&matcher->indexed, node);
        chain_posted(matcher, posted);
    }
}

static struct vd_posted *find_indexed(const struct vd_matcher *matcher, uint64_t source, uint64_t tag)
{
    struct vd_posted *oldest = NULL;
    for (unsigned i = 0; i < matcher->class_count; i++) {
        if (matcher->classes[i].members == 0)
            continue;
        struct vd_node *candidates = class_chain(matcher, &matcher->by_key, &matcher->classes[i], source, tag);
        VD_EACH (node, candidates) {
            struct vd_posted *posted = VD_CONTAINER(node, struct vd_posted, by_key);
            if (oldest && posted->order >= oldest->order)
                break;
            if (vd_pattern_fits(&posted->pattern, source, tag))
                oldest = posted;
        }
    }
    return oldest;
}

struct vd_posted *vd_match_find_posted(struct vd_matcher *matcher, uint64_t source, uint64_t tag, bool *indexed)
{
    struct vd_posted *posted = matcher->indexed_count ? find_indexed(matcher, source, tag) : NULL;
    unsigned passed = 0;
    *indexed = true;
    if (posted)
        return posted;
    VD_EACH (node, &matcher->fresh) {
        posted = VD_CONTAINER(node, struct vd_posted, node);
        if (vd_pattern_fits(&posted->pattern, source, tag)) {
            *indexed = false;
            return posted;
        }
        if (++passed > SHORT_SEARCH) {
            index_all_fresh(matcher);
            return find_indexed(matcher, source, tag);
        }
    }
    return NULL;
}

void vd_match_unpost(struct vd_matcher *matcher, struct vd_posted *posted, bool indexed)
{
    vd_list_remove(&posted->node);
    if (!indexed)
        return;
    vd_list_unlink(&posted->by_key);
    vd_list_unlink(&posted->by_source);
    vd_list_unlink(&posted->by_context);
    matcher->classes[posted->class].members--;
    if (--matcher->indexed_count == 0 && matcher->by_key.count > CHAINS_KEPT)
        free_posted_indexes(matcher);
}

struct vd_posted *vd_match_take_by_context(struct vd_matcher *matcher, const void *context)
{
    index_all_fresh(matcher);
    struct vd_node *candidates = chain(matcher, &matcher->by_context, (uintptr_t)context, 0);
    VD_EACH (node, candidates) {
        struct vd_posted *posted = VD_CONTAINER(node, struct vd_posted, by_context);
        if (posted->context == context) {
            vd_match_unpost(matcher, posted, true);
            return posted;
        }
    }
    return NULL;
}

struct vd_posted *vd_match_take_any(struct vd_matcher *matcher)
{
    const bool indexed = matcher->indexed_count > 0;
    if (vd_match_none_posted(matcher))
        return NULL;
    struct vd_posted *posted =
        VD_CONTAINER(indexed ? matcher->indexed.next : matcher->fresh.next, struct vd_posted, node);
    vd_match_unpost(matcher, posted, indexed);
    return posted;
}

void vd_match_take_by_source(struct vd_matcher *matcher, uint64_t source, struct vd_node *out)
{
    index_all_fresh(matcher);
    struct vd_node *candidates = chain(matcher, &matcher->by_source, source, 0);
    VD_EACH (node, candidates) {
        struct vd_posted *posted = VD_CONTAINER(node, struct vd_posted, by_source);
        if (posted->pattern.source != source)
            continue;
        vd_match_unpost(matcher, posted, true);
        vd_list_append(out, &posted->node);
        if (matcher->indexed_count == 0) /* the chain may have been freed */
            return;
    }
}

static void chain_held(struct vd_matcher *matcher, unsigned which, struct vd_held *held)
{
    struct vd_match_view *view = &matcher->views[which];
    vd_list_append(class_chain(matcher, &view->index, &view->class, held->source, held->tag), &held->in_view[which]);
}

static void build_view(struct vd_matcher *matcher, unsigned which)
{
    index_reset(&matcher->views[which].index, matcher->held_count);
    VD_EACH (node, &matcher->held)
        chain_held(matcher, which, VD_CONTAINER(node, struct vd_held, node));
}

static struct vd_held *find_in_view(const struct vd_matcher *matcher, unsigned which, const struct vd_pattern *pattern)
{
    const struct vd_match_view *view = &matcher->views[which];
    struct vd_node *candidates = class_chain(matcher, &view->index, &view->class, pattern->source, pattern->tag);
    VD_EACH (node, candidates) {
        struct vd_held *held = VD_CONTAINER(node - which, struct vd_held, in_view);
        if (vd_pattern_fits(pattern, held->source, held->tag))
            return held;
    }
    return NULL;
}

struct vd_held *vd_match_find_held(struct vd_matcher *matcher, const struct vd_pattern *pattern)
{
    unsigned passed = 0;
    for (unsigned i = 0; i < VD_MATCH_VIEWS; i++)
        if (matcher->views[i].class.members && is_of_class(pattern, &matcher->views[i].class))
            return find_in_view(matcher, i, pattern);
    VD_EACH (node, &matcher->held) {
        struct vd_held *held = VD_CONTAINER(node, struct vd_held, node);
        if (vd_pattern_fits(pattern, held->source, held->tag))
            return held;
        if (++passed > SHORT_SEARCH) {
            const unsigned which = matcher->next_view++ % VD_MATCH_VIEWS;
            matcher->views[which].class = class_of(pattern);
            matcher->views[which].class.members = 1;
            build_view(matcher, which);
            return find_in_view(matcher, which, pattern);
        }
    }
    return NULL;
}

void vd_match_hold(struct vd_matcher *matcher, struct vd_held *held)
{
    vd_list_append(&matcher->held, &held->node);
    matcher->held_count++;
    for (unsigned i = 0; i < VD_MATCH_VIEWS; i++) {
        if (matcher->views[i].class.members == 0)
            continue;
        if (is_crowded(&matcher->views[i].index, matcher->held_count))
            build_view(matcher, i);
        else
            chain_held(matcher, i, held);
    }
}

void vd_match_unhold(struct vd_matcher *matcher, struct vd_held *held)
{
    vd_list_remove(&held->node);
    matcher->held_count--;
    for (unsigned i = 0; i < VD_MATCH_VIEWS; i++) {
        struct vd_match_view *view = &matcher->views[i];
        if (view->class.members == 0)
            continue;
        vd_list_unlink(&held->in_view[i]);
        if (matcher->held_count > 0)
            continue;
        view->class.members = 0;
        if (view->index.count > CHAINS_KEPT)
            index_free(&view->index);
    }
}
