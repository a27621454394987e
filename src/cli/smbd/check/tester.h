/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * The client that the conformance cases drive, in manual mode. It checks every message from the server as it arrives.
 * A function that returns false has recorded the verdict, so a case is a chain of steps joined by &&.
 */
#ifndef CLI_SMBD_CHECK_TESTER_H
#define CLI_SMBD_CHECK_TESTER_H

#include "smbd/smb2.h"
#include "smbd/smbd.h"

#define SMALL 500  /* bytes in a message that fits one Send */
#define BULK 65536 /* bytes in a long one */

struct tester;

enum verdict { PASSED, FAILED, SKIPPED };

/* The server under test. */
struct target {
    struct vd_worker *worker;
    const char *address;
    bool speaks_smb2;           /* or else it echoes */
    size_t bulk;                /* BULK, or less if an SMB server takes less before a login */
    int patience_ms;            /* for an answer, or a disconnect */
    struct vd_smbd_opts timers; /* the server's */
};

/* What is known of one connection. */
struct session {
    struct vd_smbd_conn *conn;
    struct vd_smbd_request offer;
    struct vd_smbd_response response;
    uint16_t requested; /* CreditsRequested of our next message */
    bool offended;      /* we have earned a disconnect */
    bool dropped;       /* and it has come */

    struct vd_smbd_transfer last; /* from the server */
    size_t last_len;
    uint32_t owed;
    bool probed;                            /* the server awaits an answer */
    bool (*inspect)(struct tester *tester); /* a case's own check of `last`, or NULL */

    struct bytes request, reply; /* the message being carried, and what has come back */
};

struct tester {
    const struct target *target;
    enum verdict verdict;
    char reason[400];
    char step[100]; /* names the variant under way, for the reason */
    struct session now;
};

struct test_case {
    const char *name;
    bool (*run)(struct tester *tester);
    bool slow; /* it waits for the idle timer */
};

/* Each ends with an empty entry. */
extern const struct test_case negotiate_cases[], credit_cases[], transfer_cases[];

/* One Send of ours. The credit fields are filled in. */
struct shot {
    struct vd_smbd_transfer header;
    const uint8_t *data;
    size_t data_at; /* where in the Send it really is, whatever the header says */
    size_t data_len;
    size_t padded_len; /* of the Send, if that is more */
    bool offends;
};

/* ---- tester.c: verdicts, connections and single messages ---- */

CLI_PRINTF(2) bool fail(struct tester *tester, const char *format, ...);
CLI_PRINTF(2) bool skip(struct tester *tester, const char *format, ...);
CLI_PRINTF(2) bool variant(struct tester *tester, const char *format, ...); /* returns true */
/* Records why a call gave @status while we were @doing something. */
bool lost(struct tester *tester, int status, const char *doing);

/* An offer that Windows and Linux both take: 10 credits, Sends of 1,364 bytes and messages of 1 MiB. */
struct vd_smbd_request usual_offer(void);

/* Each new connection ends the last. */
bool dial(struct tester *tester);
void hang_up(struct tester *tester);
/* Sends @offer and takes any response. */
bool send_offer(struct tester *tester, struct vd_smbd_request offer);
/* Checks that the response is a success with which messages can be exchanged. */
bool expect_success(struct tester *tester);
/* The three in a row. */
bool negotiate(struct tester *tester, struct vd_smbd_request offer);

uint64_t after_ms(uint64_t ms);
/* Takes one message. Returns false with no verdict if none comes before @deadline. */
bool take(struct tester *tester, uint64_t deadline);
/* Waits for a credit, and sends. */
bool fire(struct tester *tester, struct shot shot);
bool send_empty(struct tester *tester, uint16_t flags);
/* Takes messages for @ms, answering none. */
bool idle_for(struct tester *tester, uint64_t ms);
/* The server must disconnect within @ms and the patience, and deliver nothing first unless @may_reply. */
bool expect_drop_after(struct tester *tester, uint64_t ms, bool may_reply);
bool expect_drop(struct tester *tester);

/* ---- carrier.c: messages that both an echo server and an SMB server answer ---- */

/* Finds out what kind of server @target is. Returns false if there is none. */
bool survey(struct tester *tester, struct target *target);

/* The payload that fits one Send to the server. */
uint32_t segment_len(const struct tester *tester);
/* Makes a request of @len bytes. */
bool prepare(struct tester *tester, size_t len);
/* The fragment of it that has @len bytes from @offset on. */
struct shot fragment(const struct tester *tester, size_t offset, size_t len);

/* Sends it in fragments of @segment bytes. Unless NULL, @alter may change each, knowing how many come @after it. */
typedef void alter_fn(struct tester *tester, struct shot *shot, size_t index, size_t after);
bool send_request(struct tester *tester, uint32_t segment, alter_fn *alter);
/* Takes the whole reply, granting credits only when the server has none, and checks it. */
bool expect_reply(struct tester *tester);
/* Negotiates, and carries a request of @len bytes in full fragments. */
bool exchange(struct tester *tester, struct vd_smbd_request offer, size_t len);
/*
 * Negotiates, and sends a request whose reply is @len bytes. An SMB server cannot be made to say so much before a
 * login, so it gets one credit and receives so small that its NEGOTIATE response takes several.
 */
bool open_for_long_reply(struct tester *tester, size_t len);

#endif
