#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# The kernel's client mounts Samba through the bridge, and copies 64 MiB and a source tree both ways by RDMA.
# Before that, check runs against the pair.
# shellcheck source=tests/interop/smbd.bash
. tests/interop/smbd.bash

host() {
    start_samba "$WORK/share"
    start "$viaduct" smbd bridge --listen smbd://0 --to tcp://127.0.0.1
    expect 0 '38 passed, 0 failed, 4 skipped, with SMB2' "$viaduct" smbd check "${address#smbd://}"
    start "$viaduct" smbd bridge --listen "smbd://$LAB_HOST_IP" --to tcp://127.0.0.1
    lab_post serving
    lab_wait copied
    [[ $(grep -c disconnected "$log") == 0 ]] || die "$(cat "$log")"
}

guest() {
    sums() { (cd "$1" && find file tree -type f -exec md5sum {} + | sort -k 2); }
    lab_wait serving
    lab_mount "$LAB_HOST_IP"
    mkdir /run/copy
    cp -r /run/mnt/out/. /run/copy
    sums /run/copy >"$LAB_SHARE/sums"
    cp -r /run/copy /run/mnt/back
    umount /run/mnt

    # Dialect 3.0 uses channel 1; the signed and the encrypted session keep their data inline.
    for options in vers=3.0 sign seal; do
        lab_mount "$LAB_HOST_IP" $options
        cp /run/mnt/out/small "/run/mnt/$options"
        umount /run/mnt
    done
    lab_post copied
}

unpack_samba
out=$WORK/share/out
mkdir -p "$out"
head -c 64M /dev/urandom >"$out/file"
head -c 1M /dev/urandom >"$out/small"
cp -r src "$out/tree"
"$LAB" run --siw --timeout 400 --share "$WORK/lab" --pcap "$WORK/pcap" --host "$(in_lab host)" --guest "$(in_lab guest)"

(cd "$out" && md5sum --quiet -c "$WORK/lab/sums")
(($(wc -l <"$WORK/lab/sums") == $(find src -type f | wc -l) + 1))
diff -r "$out" "$WORK/share/back"
for options in vers=3.0 sign seal; do
    cmp "$out/small" "$WORK/share/$options"
done
carried_by_rdma "$WORK/pcap" $((64 << 20))
rm -r "$WORK"/{share,pcap}
