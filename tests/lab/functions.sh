# SPDX-License-Identifier: BSD-2-Clause
# shellcheck shell=bash
# Functions available to the commands given to `lab run`.

# Host and guests: lab_wait NAME returns once anyone has called lab_post NAME.
lab_post() { : >"$LAB_SHARE/.lab/$1.posted"; }
lab_wait() { until [[ -e $LAB_SHARE/.lab/$1.posted ]]; do sleep 0.1; done; }

# Guests: returns once an RDMA listener in this guest has the port.
lab_wait_listen() {
	until [[ $(rdma resource show cm_id state LISTEN) =~ :$1([^0-9]|$) ]]; do sleep 0.1; done
}

lab_siw() { rdma link add siw0 type siw netdev eth0; }
lab_rxe() { rdma link add rxe0 type rxe netdev eth0; }

# Guests: serves /run/share as "share" to user "lab", password "lab". Each
# argument is a further line for [global]. Create the RDMA device first.
lab_ksmbd() {
	local dir=/run/ksmbd
	mkdir -p $dir /run/share
	printf '%s\n' '[global]' "$@" \
		'[share]' 'path = /run/share' 'read only = no' 'force user = root' >$dir/conf
	: >$dir/users
	ksmbd.adduser -i $dir/users -a lab -p lab >/dev/null
	ksmbd.mountd -c $dir/conf -u $dir/users
	if [[ -e /sys/class/infiniband/siw0 ]]; then
		lab_wait_listen 5445
	elif [[ -e /sys/class/infiniband/rxe0 ]]; then
		lab_wait_listen 445
	else
		until [[ $(ss -Hltn sport = 445) ]]; do sleep 0.1; done
	fi
}

# Guests: lab_mount ADDRESS [OPTIONS] mounts "share" on /run/mnt over SMB Direct.
lab_mount() {
	mkdir -p /run/mnt
	mount.cifs "//$1/share" /run/mnt -o "rdma,vers=3.1.1,user=lab,password=lab${2:+,$2}"
}

export -f lab_post lab_wait lab_wait_listen lab_siw lab_rxe lab_ksmbd lab_mount

# The rest is the lab's own.

lab_main() { # name, command
	local n status=0
	for ((n = 1; n <= LAB_GUESTS; n++)); do lab_wait "guest$n-up"; done
	env --default-signal bash -e -c "$2" || status=$?
	echo $status >"$LAB_SHARE/.lab/$1.status"
}

lab_guest_main() { # the switches: siw, rxe, ksmbd
	local name=guest$LAB_GUEST switch setup=:
	local files=$LAB_SHARE/.lab/$name
	for switch in siw rxe ksmbd; do
		[[ " $* " != *" $switch "* || ($switch == ksmbd && $LAB_GUEST != 1) ]] ||
			setup+="; lab_$switch"
	done
	if bash -e -c "$setup"; then
		lab_post "$name-up"
		lab_main "$name" "$(<"$files.sh")"
	else
		echo 125 >"$files.status"
	fi </dev/null &>>"$files.log"
	while :; do sleep 3600; done # keep serving until the run ends
}
