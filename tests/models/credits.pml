/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Credits and rendezvous between two ends that both send and receive: send.c, message.c, transfer.c and control.c.
 *
 * The link may be a card's, with only so many slots for packets. Each program sends small or large messages and waits
 * for one tag after another, in any order that leaves no more messages unmatched than the receiver promises to hold.
 * To keep the model small, only end 0 inquires before it sends a small message as a header.
 * The model asserts the bounds, that no receive completes before its data, and that everything completes.
 * Each WITHOUT_* macro removes one rule.
 */
#define MESSAGES 4 /* from end 0; message i has tag i */
#define REPLIES 2  /* from end 1 */
#define SLOTS 4
#define PROMISED 1 /* unmatched messages that block no later match */
#define BATCH 2    /* credit for messages goes back for so many at once */
#define HOLD_PAYLOADS 1

#ifdef WITHOUT_SPARE_BATCH
#define HOLD_MESSAGES (PROMISED + 1)
#else
#define HOLD_MESSAGES (PROMISED + BATCH)
#endif

#ifdef WITHOUT_RESERVED_SLOTS
#define RESERVED 0
#else
#define RESERVED 1
#endif

mtype = {EAGER, REQ, OK, WRITE, DONE, CREDIT, ASK, ANSWER};

/* The inquiry of a sender that lacks credit for a payload. */
#define UNASKED 0
#define ASKED 1
#define STALE 2
#define ANSWERED 3

/* A packet: its type, its tag or the slots that it returns, and the messages and payloads that it returns. */
chan wire[2] = [2 * MESSAGES] of {mtype, byte, byte, byte};
chan waiting[2] = [2 * MESSAGES] of {mtype, byte, byte, byte}; /* control packets that have no slot */
byte in_slots[2];
bit card; /* only a card has a limit on packets */

#define PEER (1 - me)
#define OURS (me == 0 -> MESSAGES : REPLIES)
#define THEIRS (me == 0 -> REPLIES : MESSAGES)
#define NONE 255

/* Sets of tags. */
#define BIT(tag) (1 << (tag))
#define BELOW(tag) (BIT(tag) - 1)
#define COUNT(set) (((set) & 1) + ((set) >> 1 & 1) + ((set) >> 2 & 1) + ((set) >> 3 & 1))
#define MAY_WANT(tag) (tag < THEIRS && !(received & BIT(tag)) && COUNT(~received & BELOW(tag)) <= PROMISED)

#define HAS_SLOT (slots > RESERVED && len(waiting[me]) == 0)

#ifdef WITHOUT_MESSAGE_CREDIT
#define CAN_START (sent < OURS && HAS_SLOT)
#elif defined(WITHOUT_HEADER_ONLY_SENDS)
#define CAN_START (sent < OURS && HAS_SLOT && messages > 0 && payloads > 0)
#else
#define CAN_START (sent < OURS && HAS_SLOT && messages > 0 && (!stuck || FITS_EAGER || inquiry == ANSWERED))
#endif
#define MUST_ASK (sent < OURS && HAS_SLOT && messages > 0 && !FITS_EAGER && inquiry == UNASKED)

#ifdef WITHOUT_PAYLOAD_CREDIT
#define FITS_EAGER true
#else
#define FITS_EAGER (payloads > 0)
#endif

inline transmit(kind, x, y, z)
{
    slots = slots - card;
    in_slots[PEER] = in_slots[PEER] + card;
    assert(in_slots[PEER] <= SLOTS);
    wire[PEER] ! kind, x, y, z
}

/* It needs a slot, but no credit. */
inline send_control(kind, x)
{
    if
#ifdef WITHOUT_SLOTS_FOR_CONTROL
    :: true -> transmit(kind, x, 0, 0)
#else
    :: HAS_SLOT -> transmit(kind, x, 0, 0)
#endif
    :: else -> waiting[me] ! kind, x, 0, 0
    fi
}

inline return_credit()
{
    if
    :: HAS_SLOT || (owed_slots >= SLOTS / 2 && slots > 0) ->
        transmit(CREDIT, owed_slots, owed_messages, owed_payloads);
        owed_slots = 0; owed_messages = 0; owed_payloads = 0
    :: !HAS_SLOT && owed_slots < SLOTS / 2 ->
        waiting[me] ! CREDIT, 0, owed_messages, owed_payloads;
        owed_messages = 0; owed_payloads = 0
    :: else
    fi
}

inline complete_receive()
{
    assert(filled);
    received = received | BIT(wanted);
    wanted = NONE;
    filled = false
}

/* The receive has found its message, which is then no longer held. */
inline match(eager)
{
    if
    :: eager -> filled = true; complete_receive(); owed_payloads++
    :: else -> send_control(OK, wanted)
    fi;
    owed_messages++;
    if
    :: owed_messages >= BATCH || owed_payloads > 0 -> return_credit()
    :: else
    fi
}

inline post_receive()
{
    if
    :: MAY_WANT(0) -> wanted = 0
    :: MAY_WANT(1) -> wanted = 1
    :: MAY_WANT(2) -> wanted = 2
    :: MAY_WANT(3) -> wanted = 3
    fi;
    if
    :: held & BIT(wanted) ->
        a = held_payloads & BIT(wanted);
        held = held & ~BIT(wanted);
        held_payloads = held_payloads & ~a;
        match(a)
    :: else
    fi
}

inline start_send()
{
    if
    :: FITS_EAGER -> payloads--; transmit(EAGER, sent, 0, 0); completed++
    :: !stuck || !FITS_EAGER -> transmit(REQ, sent, 0, 0) /* it is large, or past the budget */
    fi;
    stuck = false;
    messages--;
    sent++
}

inline take_message()
{
    if
    :: a == wanted -> match(type == EAGER)
    :: else ->
        held = held | BIT(a);
        held_payloads = held_payloads | (type == EAGER -> BIT(a) : 0);
        assert(COUNT(held) <= HOLD_MESSAGES && COUNT(held_payloads) <= HOLD_PAYLOADS)
    fi
}

inline take_credit()
{
    slots = slots + a;
    messages = messages + b;
    payloads = payloads + c;
    inquiry = (c == 0 -> inquiry : (inquiry == ASKED || inquiry == STALE -> STALE : UNASKED));
    assert(slots <= SLOTS && messages <= HOLD_MESSAGES && payloads <= HOLD_PAYLOADS);
    do
    :: slots > RESERVED && len(waiting[me]) > 0 -> waiting[me] ? type, a, b, c; transmit(type, a, b, c)
    :: else -> break
    od
}

inline take_ok()
{
#ifdef WITHOUT_DONE_BEHIND_WRITE
    send_control(DONE, a);
    wire[PEER] ! WRITE, a, 0, 0;
#else
    wire[PEER] ! WRITE, a, 0, 0;
    send_control(DONE, a);
#endif
    completed++
}

inline take_packet()
{
    if
    :: type == WRITE -> assert(a == wanted); filled = true
    :: else ->
        in_slots[me] = in_slots[me] - card;
        owed_slots = owed_slots + card;
        if
        :: type == EAGER || type == REQ -> take_message()
        :: type == OK -> take_ok()
        :: type == DONE -> assert(a == wanted); complete_receive()
        :: type == CREDIT -> take_credit()
        :: type == ASK -> send_control(ANSWER, 0)
        :: type == ANSWER -> inquiry = (inquiry == ASKED -> ANSWERED : UNASKED)
        fi;
        if
        :: owed_slots >= SLOTS / 2 -> return_credit()
        :: else
        fi
    fi
}

proctype side(bit me)
{
    short slots = SLOTS, messages = HOLD_MESSAGES, payloads = HOLD_PAYLOADS;
    byte sent, completed, owed_slots, owed_messages, owed_payloads;
    byte held, held_payloads, received, wanted = NONE;
    bool filled;
    bool stuck; /* the next message is small and has found no credit */
    byte inquiry;
    mtype type;
    byte a, b, c;
    do
    :: atomic { CAN_START -> start_send() }
    :: atomic { me == 0 && MUST_ASK -> stuck = true; inquiry = ASKED; send_control(ASK, 0) }
    :: atomic { me == 0 && !stuck && sent < OURS && !FITS_EAGER && inquiry == STALE -> stuck = true }
    :: atomic { wanted == NONE && received != BELOW(THEIRS) -> post_receive(); a = 0 }
    :: atomic { wire[me] ? type, a, b, c -> take_packet(); type = 0; a = 0; b = 0; c = 0 }
    :: timeout -> assert(completed == OURS && received == BELOW(THEIRS)); break
    od
}

init
{
    if
    :: card = 0
    :: card = 1
    fi;
    atomic { run side(0); run side(1) }
}
