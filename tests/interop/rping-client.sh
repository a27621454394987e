# SPDX-License-Identifier: BSD-2-Clause
# The iWARP link as the client of rping on Linux siw: with and without CRC, short and long, and with a wrong key.
# shellcheck shell=bash disable=SC2016

# The many short connections are for siw's habit of overlooking a first message.
"$LAB" run --siw --timeout 120 --guest '
	rping -s -P -a $LAB_GUEST_IP -p 7000 -S 65535 >/dev/null 2>&1 &
	rping -s -a $LAB_GUEST_IP -p 7001 >/dev/null 2>&1 &
	lab_wait_listen 7000; lab_wait_listen 7001; lab_post ready' --host '
	lab_wait ready
	ours=$BUILD/tests/iwarp/iwarp_rping
	for crc in crc no-crc; do
		for size in 26 1500 65535; do $ours client $LAB_GUEST_IP:7000 5 $size $crc; done
	done
	for _ in {1..40}; do $ours client $LAB_GUEST_IP:7000 1 64 crc; done
	$ours wrong-key $LAB_GUEST_IP:7001 0 0 crc'
