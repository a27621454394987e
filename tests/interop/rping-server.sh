# SPDX-License-Identifier: BSD-2-Clause
# The iWARP link as the server for rping on Linux siw, which checks the data: with and without CRC, short and long.
# shellcheck shell=bash disable=SC2016

"$LAB" run --siw --timeout 120 --host '
	for crc in crc no-crc; do
		for size in 26 1500 65535; do
			$BUILD/tests/iwarp/iwarp_rping server $LAB_HOST_IP:7000 5 $size $crc | { read -r; lab_post $crc-$size; }
			((PIPESTATUS[0] == 0))
		done
	done' --guest '
	for crc in crc no-crc; do
		for size in 26 1500 65535; do
			lab_wait $crc-$size
			rping -c -a $LAB_HOST_IP -p 7000 -C 5 -S $size -V
		done
	done'
