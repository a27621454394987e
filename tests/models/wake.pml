/* SPDX-License-Identifier: BSD-2-Clause */
/*
 * Sleep and wake-up on a shared-memory ring: vd_shm_doze(), vd_shm_rouse(), vd_shm_notify(), vd_shm_ring() and doze().
 *
 * A writer sleeps for space and a reader for data. Each side's stores wait in a buffer before the other can see them,
 * as on x86. A lost wake-up shows as a deadlock. Each WITHOUT_* macro removes one rule.
 */
#define WRITER 0
#define READER 1
#define RECORDS 3
#define CAPACITY 2

#define FENCE 1
#define DATA 2
#define SPACE 4

/* Shared memory: how far each side has got, and then each side's bell. */
#define COUNT(side) (side)
#define BELL(side) (2 + (side))
byte memory[4] = {0, 0, FENCE, FENCE};
chan stores[2] = [3] of {byte, byte};

bool note[2];       /* the side's socket is readable */
bool barrier_agreed; /* both processes can use membarrier() */

#define OTHER (1 - me)
#define HAS_WORK (me == WRITER -> count - memory[COUNT(READER)] < CAPACITY : memory[COUNT(WRITER)] > count)

proctype processor(bit me)
{
    byte place, value;
end:
    do
    :: atomic { stores[me] ? place, value -> memory[place] = value; place = 0; value = 0 }
    od
}

inline fence()
{
    empty(stores[me])
}

inline notify()
{
    if
    :: memory[BELL(OTHER)] != 0 ->
#ifndef WITHOUT_NOTIFIER_FENCE
        fence();
#endif
        if
        :: memory[BELL(OTHER)] & (me == WRITER -> DATA : SPACE) ->
            atomic {
                fence();
                rung = memory[BELL(OTHER)] & (DATA | SPACE);
                memory[BELL(OTHER)] = memory[BELL(OTHER)] & FENCE
            }
            if
            :: rung -> rung = 0; note[OTHER] = true
            :: else
            fi
        :: else
        fi
    :: else
    fi
}

inline rouse()
{
    fenced = true;
#ifdef WITHOUT_FENCE_BIT
    stores[me] ! BELL(me), 0
#else
    stores[me] ! BELL(me), FENCE
#endif
}

inline doze()
{
#ifdef WITHOUT_SPACE_BELL
    stores[me] ! BELL(me), FENCE | DATA;
#else
    stores[me] ! BELL(me), FENCE | DATA | (me == WRITER -> SPACE : 0);
#endif
#ifndef WITHOUT_SLEEPER_FENCE
    fence();
#endif
#ifndef WITHOUT_MEMBARRIER
    if
    :: barrier_agreed && !fenced -> empty(stores[OTHER])
    :: else
    fi;
#endif
    if
#ifndef WITHOUT_SECOND_LOOK
    :: HAS_WORK
#endif
    :: else -> note[me]; note[me] = false
    fi;
    rouse()
}

proctype side(bit me)
{
    byte count, rung;
    bool fenced = true;
    do
    :: count == RECORDS -> break
    :: count < RECORDS && HAS_WORK ->
        count++;
        stores[me] ! COUNT(me), count;
        notify()
    :: count < RECORDS && !HAS_WORK -> doze()
    /* After enough batches without a sleep, the other side is spared its fence. */
#ifdef WITHOUT_AGREEMENT
    :: fenced ->
#else
    :: fenced && barrier_agreed ->
#endif
        fenced = false;
        stores[me] ! BELL(me), 0
    od
}

init
{
    if
    :: barrier_agreed = true
    :: barrier_agreed = false
    fi;
    atomic { run processor(WRITER); run processor(READER); run side(WRITER); run side(READER) }
}
