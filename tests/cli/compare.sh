#!/bin/bash
# SPDX-License-Identifier: BSD-2-Clause
# bench/compare: its arithmetic on figures made up for the purpose, and one real row.
# shellcheck source=lib.sh
source "$(dirname "$0")/lib.sh"

# figures ROW SIZE LABEL FIGURE[@CROSSING]...: one figure for each round.
figures() {
    local round=0 run
    for run in "${@:4}"; do
        [[ $run == *@* ]] || run+=@50
        printf '%s\t%s\t%s\t%s\t%s\t%s\n' "$1" "$2" $((++round)) "$3" "${run%@*}" "${run#*@}"
    done >>figures.tsv
}

report() {
    exits 0 awk -f "$root/bench/report.awk" rows figures.tsv
}

test_a_ratio_is_the_median_of_pairs_against_the_best_rival() {
    printf '%s\n' 'a; shm; lat 8; Case' '    Viaduct; UCX|libfabric; <= 0.7' '    Viaduct; ring; <= 1.1 or 30' \
        '    Viaduct; ring; <= 1.1 or 10' '    VIPL; Viaduct; <= 1.3' >rows
    figures a 8 Viaduct 100 400 90
    figures a 8 'UCX 1.1' 1000 1000 1000
    figures a 8 'libfabric 2.0 shm' 125 500 300
    figures a 8 ring 80 380 70
    report
    has run.out '^\| Case \| Viaduct \| 100 ns \| libfabric 2.0 shm \| 300 ns \| 50 ns \| 0.80 \| ≤ 0.7 \| \*\*short\*\* \|$'
    has run.out '\| 1.25 \| ≤ 1.1 or \+30 ns \| met \|$'
    has run.out '\| 1.25 \| ≤ 1.1 or \+10 ns \| \*\*short\*\* \|$'
    has run.out '^Targets: 1 met, 2 short, 0 to repeat, 1 not run'
}

test_runs_are_paired_only_at_a_like_crossing() {
    printf '%s\n' 'a; shm; lat 8; Case' '    Viaduct; UCX; < 1' '    Viaduct; ring; < 1' >rows
    figures a 8 Viaduct 400@200 400@210 90@60
    figures a 8 UCX 100@55 100@65 500@190
    figures a 8 ring 1000@0 1000@900
    report
    has run.out 'UCX .* 0.90 .* met'
    has run.out 'ring .* unlike .* repeat'
}

test_a_sweep_is_judged_by_its_worst_size_and_steps_by_the_steepest() {
    printf '%s\n' 'a; shm; bw sweep; Sweep' '    Viaduct; UCX; >= 0.9' 'b; shm; bw steps; Steps' '    Viaduct; -; <= 1.5' >rows
    figures a 1024 Viaduct 2e9
    figures a 1024 'UCX 1.1' 1e9
    figures a 2048 Viaduct 3e9
    figures a 2048 'UCX 1.1' 2e9
    figures a 2048 'UCX 1.1 (paced)' 4e9
    figures b 100 Viaduct 1e9
    figures b 120 Viaduct 6e8
    figures b 144 Viaduct 6e8
    report
    has run.out 'Viaduct at 2 KiB \| 3 GB/s \| UCX 1.1 \(paced\) \| 4 GB/s \| 50 ns \| 0.75 .*short'
    has run.out 'Viaduct at 120 B .* 2.00 .*short'
    equal "$(awk 'END { print $1, $2 / 1e9, $3 / 1e9 }' a.dat)" "2048 3 4"
}

test_a_row_runs_by_itself() {
    (($(nproc) > 1)) || skip "needs two CPUs"
    ln -s "$build/bench" bench
    ROWS=shm-lat WITH='^Viaduct|ring' ROUNDS=1 MS=1 exits 0 "$root/bench/compare" .
    has run.out '^\| Shared memory, 8 B, one way \| Viaduct \| [0-9.]+ .s \| bare ring \| [0-9.]+ .s \|'
    ROWS=nonsense exits 2 "$root/bench/compare" .
    has run.log 'no row matches'
}

run_suite
