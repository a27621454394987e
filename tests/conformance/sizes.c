/* SPDX-License-Identifier: BSD-2-Clause */
/* Every operation at sizes on both sides of every threshold, at odd addresses, and once beyond 4 GiB. */
#include "conformance.h"

#include <sys/mman.h>
#include <unistd.h>

#define SIZES_MAX 4096
#define BATCH_MAX 128
#define SEGMENT 64704 /* the most payload in one of our iWARP frames: the one threshold of another kind */
#define GAP 17        /* BLANK bytes between two buffers of a batch */

/* Buffers that are in flight together, side by side in one arena. */
struct batch {
    size_t count;
    size_t len[BATCH_MAX], offset[BATCH_MAX];
    size_t extent;
    uint8_t *arena;
    struct region region; /* the server's arena */
};

/* A threshold is a power of two less some header, so all the sizes a little below each are tried. */
static size_t list_sizes(size_t *sizes)
{
    size_t count = 0;
    for (size_t len = 0; len < scaled(400, 140); len++)
        sizes[count++] = len;
    for (size_t len = SEGMENT - scaled(40, 1); len <= SEGMENT + 1; len++)
        sizes[count++] = len;
    for (size_t power = 256; power <= scaled(4 * MIB, 256 * KIB); power *= 2) {
        const size_t below = power <= scaled(64 * KIB, 256) ? 100 : 1;
        for (size_t len = power - below; len <= power + 1; len++)
            sizes[count++] = len;
        sizes[count++] = power + power / 2 + 3;
    }
    assert_that(count <= SIZES_MAX);
    return count;
}

static void sweep(struct side *s, const struct vd_conn_opts *opts, void (*move)(struct side *s, const struct batch *b))
{
    static size_t sizes[SIZES_MAX];
    const size_t count = list_sizes(sizes);
    const size_t arena_len = sizes[count - 1] + 2 * GAP;
    struct batch b = {.arena = buffer(arena_len)};
    meet(s, opts);
    b.region = share_memory(s, b.arena, arena_len, ALL_RIGHTS, NULL);
    for (size_t next = 0; next < count;) {
        b.count = 0;
        for (b.extent = GAP; next < count && b.count < BATCH_MAX && b.extent + sizes[next] + GAP <= arena_len; next++) {
            b.len[b.count] = sizes[next];
            b.offset[b.count++] = b.extent;
            b.extent += sizes[next] + GAP;
        }
        memset(b.arena, BLANK, b.extent);
        move(s, &b);
    }
}

static void fill(const struct batch *b)
{
    for (size_t i = 0; i < b->count; i++)
        pattern_fill(b->arena + b->offset[i], b->len[i], b->len[i]);
}

static void check_one(const struct batch *b, size_t i)
{
    assert_pattern(b->arena + b->offset[i], b->len[i], b->len[i]);
    assert_blank(b->arena + b->offset[i] - GAP, GAP);
    assert_blank(b->arena + b->offset[i] + b->len[i], GAP);
}

/* Each operation completes once, in any order, with its own length. */
static void expect_each(struct side *s, const struct batch *b, int op)
{
    bool seen[BATCH_MAX] = {0};
    for (size_t n = 0; n < b->count; n++) {
        const struct vd_completion done = side_expect(s, op, 0);
        const size_t i = NUMBER(done.context);
        assert_that(i < b->count && !seen[i] && done.conn == s->conn);
        assert_int_equal(done.len, b->len[i]);
        check_one(b, i);
        seen[i] = true;
    }
}

static void send_batch(struct side *s, const struct batch *b, uint32_t flags)
{
    fill(b);
    for (size_t i = 0; i < b->count; i++)
        post_send(s, b->arena + b->offset[i], b->len[i], .flags = flags, .context = CONTEXT(i), .tag = i, .imm = ~i);
}

static void post_receives(struct side *s, const struct batch *b, uint32_t flags)
{
    for (size_t i = 0; i < b->count; i++)
        post_recv(s, b->arena + b->offset[i], b->len[i] + i % 2 * GAP, .flags = flags & VD_TAGGED,
                  .context = CONTEXT(i), .tag = i);
}

static void expect_receives(struct side *s, const struct batch *b, uint32_t flags)
{
    for (size_t i = 0; i < b->count; i++) {
        const struct vd_completion done = expect_message(s, b->len[i], b->len[i]);
        assert_int_equal(NUMBER(done.context), i);
        assert_int_equal(done.flags, flags & (VD_TAGGED | VD_IMM));
        assert_that(!(flags & VD_TAGGED) || done.tag == i);
        assert_that(!(flags & VD_IMM) || done.imm == ~i);
        check_one(b, i);
    }
}

static void move_expected(struct side *s, const struct batch *b, bool receiving, uint32_t flags)
{
    if (receiving) {
        post_receives(s, b, flags);
        side_barrier(s);
        expect_receives(s, b, flags);
    } else {
        side_barrier(s);
        send_batch(s, b, flags);
        expect_each(s, b, VD_OP_SEND);
    }
}

static void move_plain(struct side *s, const struct batch *b)
{
    move_expected(s, b, is_server, 0);
}

static void every_size_reaches_a_posted_receive(struct side *s)
{
    sweep(s, NULL, move_plain);
}

static void move_back(struct side *s, const struct batch *b)
{
    move_expected(s, b, !is_server, VD_TAGGED | VD_IMM | VD_DELIVERED);
}

static void every_size_is_delivered_to_the_client_with_tag_and_imm(struct side *s)
{
    sweep(s, NULL, move_back);
}

static void every_size_keeps_the_strict_rules(struct side *s)
{
    sweep(s, &(struct vd_conn_opts){.flags = VD_CONN_STRICT, .reliability = VD_RELIABLE_RECEPTION}, move_plain);
}

static void move_early(struct side *s, const struct batch *b)
{
    if (is_server) {
        catch_up(s);
        post_receives(s, b, VD_TAGGED);
        expect_receives(s, b, VD_TAGGED);
    } else {
        send_batch(s, b, VD_TAGGED);
        catch_up(s);
        expect_each(s, b, VD_OP_SEND);
    }
}

static void every_size_waits_for_a_late_receive(struct side *s)
{
    sweep(s, NULL, move_early);
}

static void move_by_put(struct side *s, const struct batch *b)
{
    side_barrier(s);
    if (is_server) {
        for (size_t i = 1; i < b->count; i += 2) {
            const struct vd_completion done = side_expect(s, VD_OP_PUT_ARRIVED, 0);
            assert_that(done.imm == i && done.len == b->len[i]);
            assert_that(done.len == 0 || done.buf == b->arena + b->offset[i]);
            check_one(b, i);
        }
    } else {
        fill(b);
        for (size_t i = 0; i < b->count; i++)
            post_put(s, b->arena + b->offset[i], b->len[i], &b->region, b->offset[i], .flags = i % 2 ? VD_IMM : 0,
                     .context = CONTEXT(i), .imm = i);
        expect_each(s, b, VD_OP_PUT);
    }
    catch_up(s);
    for (size_t i = 0; i < b->count; i++)
        check_one(b, i);
}

static void every_size_can_be_put(struct side *s)
{
    sweep(s, NULL, move_by_put);
}

static void every_size_can_be_put_unreliably(struct side *s)
{
    sweep(s, &(struct vd_conn_opts){.reliability = VD_UNRELIABLE}, move_by_put);
}

static void move_by_get(struct side *s, const struct batch *b)
{
    if (is_server)
        fill(b);
    side_barrier(s);
    if (!is_server) {
        for (size_t i = 0; i < b->count; i++)
            post_get(s, b->arena + b->offset[i], b->len[i], &b->region, b->offset[i], .context = CONTEXT(i));
        expect_each(s, b, VD_OP_GET);
    }
    side_barrier(s);
}

static void every_size_can_be_got(struct side *s)
{
    sweep(s, NULL, move_by_get);
}

const struct test_case size_cases[] = {
    CASE(every_size_reaches_a_posted_receive),
    CASE(every_size_is_delivered_to_the_client_with_tag_and_imm),
    CASE(every_size_keeps_the_strict_rules),
    CASE(every_size_waits_for_a_late_receive),
    CASE(every_size_can_be_put),
    CASE(every_size_can_be_put_unreliably),
    CASE(every_size_can_be_got),
    {0},
};

/* The source repeats with a period that does not divide 4 GiB, so an offset that is cut to 32 bits shows. */
#define PERIOD (3 * MIB)
#define HUGE_LEN (1366 * PERIOD - 5)

static uint8_t *reserve_huge(void)
{
    uint8_t *memory = mmap(NULL, HUGE_LEN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    assert_that(memory != MAP_FAILED);
    madvise(memory, HUGE_LEN, MADV_HUGEPAGE);
    return memory;
}

/* One period mapped again and again, which takes no memory. */
static uint8_t *huge_source(void)
{
    uint8_t *memory = config->mappable ? buffer(HUGE_LEN + 5) : reserve_huge();
    const int fd = memfd_create("period", MFD_CLOEXEC);
    assert_sys(ftruncate(fd, PERIOD));
    for (size_t at = 0; at < HUGE_LEN; at += PERIOD) {
        if (!config->mappable)
            assert_that(mmap(memory + at, PERIOD, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd, 0) != MAP_FAILED);
        if (at == 0 || config->mappable)
            pattern_fill(memory + at, PERIOD, 1);
    }
    close(fd);
    return memory;
}

static void check_huge(const uint8_t *memory)
{
    assert_pattern(memory, PERIOD, 1);
    for (size_t at = PERIOD; at < HUGE_LEN; at += PERIOD) {
        if (memcmp(memory + at, memory, HUGE_LEN - at < PERIOD ? HUGE_LEN - at : PERIOD) != 0)
            fail_because("wrong bytes after offset %zu", at);
    }
}

static void begin_huge(struct side *s, bool by_default)
{
    const size_t total = (size_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    if (config->remote || total < (config->mappable ? 3 : 2) * HUGE_LEN)
        skip_because("it needs both sides on one machine with more memory");
    if (!by_default && !full_run())
        skip_because("it runs with TEST_FULL=1");
    setenv("TEST_PATIENCE_MS", "240000", 1);
    meet(s, NULL);
}

static void a_message_beyond_4_gib_arrives(struct side *s)
{
    begin_huge(s, strcmp(config->name, "shm-malloc") == 0 || strcmp(config->name, "tcp4-crc") == 0);
    uint8_t *memory = is_server ? reserve_huge() : huge_source();
    assert_status(is_server ? vd_recv(s->conn, memory, HUGE_LEN, NULL) : vd_send(s->conn, memory, HUGE_LEN, NULL), 0);
    assert_int_equal(side_expect(s, is_server ? VD_OP_RECV : VD_OP_SEND, 0).len, HUGE_LEN);
    if (is_server)
        check_huge(memory);
}

static void a_put_beyond_4_gib_arrives(struct side *s)
{
    begin_huge(s, false);
    uint8_t *memory = is_server ? reserve_huge() : huge_source();
    const struct region region = share_memory(s, memory, HUGE_LEN, VD_REMOTE_WRITE, NULL);
    if (!is_server)
        post_put(s, memory, HUGE_LEN, &region, 0, .flags = VD_IMM);
    assert_int_equal(side_expect(s, is_server ? VD_OP_PUT_ARRIVED : VD_OP_PUT, 0).len, HUGE_LEN);
    if (is_server)
        check_huge(memory);
}

static void a_get_beyond_4_gib_arrives(struct side *s)
{
    begin_huge(s, false);
    uint8_t *memory = is_server ? huge_source() : reserve_huge();
    const struct region region = share_memory(s, memory, HUGE_LEN, VD_REMOTE_READ, NULL);
    if (is_server)
        return;
    post_get(s, memory, HUGE_LEN, &region, 0, 0);
    assert_int_equal(side_expect(s, VD_OP_GET, 0).len, HUGE_LEN);
    check_huge(memory);
}

const struct test_case huge_cases[] = {
    CASE(a_message_beyond_4_gib_arrives),
    CASE(a_put_beyond_4_gib_arrives),
    CASE(a_get_beyond_4_gib_arrives),
    {0},
};
