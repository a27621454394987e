# shellcheck shell=bash disable=SC2016
# SPDX-License-Identifier: BSD-2-Clause
# The card link keeps the rules of link.h on both software devices.
. tests/interop/verbs.bash

for device in rxe siw; do
    "$LAB" run "--$device" --guest "$BUILD"'/tests/verbs/test_verbs_link $LAB_GUEST_IP' | tee "$WORK/$device"
done
grep -q 'the invalidation was reported' "$WORK/rxe"
! grep SKIPPED "$WORK/rxe" "$WORK/siw"
