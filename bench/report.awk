# SPDX-License-Identifier: BSD-2-Clause
# Turns bench/rows and the raw figures into the table of targets (printed), figures.md, and a .dat file for each plot.

NR == FNR && /^[a-z]/ {
    split($0, field, "; ")
    row = rows[++row_count] = field[1]
    split(field[3], job, " ")
    test[row] = job[1]
    shape[row] = job[2]
    title[row] = field[4]
}

NR == FNR && /^ / {
    sub(/^ +/, "")
    targets[row, ++target_count[row]] = $0
}

NR != FNR {
    split($0, field, "\t")
    row = field[1]
    if (!((row, "size", field[2]) in seen))
        sizes[row, ++size_count[row]] = field[2]
    if (!((row, "label", field[4]) in seen))
        labels[row, ++label_count[row]] = field[4]
    seen[row, "size", field[2]] = seen[row, "label", field[4]] = 1
    figure[row, field[2], field[3], field[4]] = field[5] + 0
    crossing[row, field[2], field[3], field[4]] = field[6] + 0
    crossing_count[row, field[6] + 0]++
    if (field[3] + 0 > rounds)
        rounds = field[3] + 0
}

function median(values, n,    i, j, value) {
    for (i = 2; i <= n; i++) {
        value = values[i]
        for (j = i; j > 1 && values[j - 1] > value; j--)
            values[j] = values[j - 1]
        values[j] = value
    }
    return n ? (values[int((n + 1) / 2)] + values[int(n / 2) + 1]) / 2 : ""
}

# Returns whether two runs found the CPUs about equally far apart.
function alike(a, b) {
    return a < 2 * b && b < 2 * a
}

# Returns the crossing that most of a row's runs are like.
function usual_crossing(row,    ns, other, count, most) {
    if (row in usual)
        return usual[row]
    for (ns = 4; ns < 4000; ns = int(ns * 1.25)) {
        count = 0
        for (other = int(ns / 1.5); other < ns * 1.5; other++)
            count += crossing_count[row, other]
        if (count > most) {
            most = count
            usual[row] = ns
        }
    }
    return usual[row]
}

# Returns the median of the runs at the usual crossing, or failing those, of all.
function typical(row, size, label,    values, n, any, round, run) {
    for (any = 0; any < 2 && !n; any++) {
        for (round = 1; round <= rounds; round++) {
            run = row SUBSEP size SUBSEP round SUBSEP label
            if (run in figure && (any || alike(crossing[run], usual_crossing(row))))
                values[++n] = figure[run]
        }
    }
    return median(values, n)
}

# Returns the run of a contender that is nearest to a round, among those with a like crossing unless `any`; or "".
function nearest(row, size, label, round, ns, any,    step, run) {
    for (step = 1; step <= 2 * rounds; step++) {
        run = row SUBSEP size SUBSEP (round + (step % 2 ? -1 : 1) * int(step / 2)) SUBSEP label
        if (run in figure && (any || alike(crossing[run], ns)))
            return run
    }
    return ""
}

# Returns the median of a / b over pairs of runs. Also sets the medians a_figure, b_figure and gap, and the text `apart`.
function paired(row, a_size, a, b_size, b,    ratios, as, bs, gaps, crossings, n, any, round, a_run, b_run) {
    for (any = 0; any < 2 && !n; any++) {
        for (round = 1; round <= rounds; round++) {
            b_run = row SUBSEP b_size SUBSEP round SUBSEP b
            if (!(b_run in figure) || figure[b_run] <= 0)
                continue
            if ((a_run = nearest(row, a_size, a, round, crossing[b_run], any)) == "")
                continue
            as[++n] = figure[a_run]
            bs[n] = figure[b_run]
            ratios[n] = as[n] / bs[n]
            gaps[n] = as[n] - bs[n]
            crossings[n] = crossing[b_run]
        }
    }
    a_figure = median(as, n)
    b_figure = median(bs, n)
    gap = median(gaps, n)
    apart = any > 1 ? "unlike" : sprintf("%.0f ns", median(crossings, n))
    return median(ratios, n)
}

function scaled(value, step, units,    unit, n, i) {
    n = split(units, unit, " ")
    for (i = 1; value >= step - 0.5 && i < n; i++)
        value /= step
    return sprintf(value >= 999.5 ? "%.0f %s" : "%.3g %s", value, unit[i])
}

function bytes(value) {
    return scaled(value, 1024, "B KiB MiB")
}

function shown(row, value) {
    if (test[row] == "memory")
        return bytes(value)
    return scaled(value, 1000, test[row] == "bw" ? "B/s kB/s MB/s GB/s" : test[row] == "rate" ? "/s k/s M/s" : "ns us ms")
}

# Returns whether a is a worse figure than b.
function worse(row, a, b) {
    return test[row] == "bw" || test[row] == "rate" ? a < b : a > b
}

# Each judge_* function sets `value`, which the bound applies to, and returns the table's cells; or "" without figures.

function judge_ratio(row, subject, rivals,    s, l, size, rival, ratio, cells) {
    for (s = 1; s <= size_count[row]; s++) {
        for (l = 1; l <= label_count[row]; l++) {
            size = sizes[row, s]
            rival = labels[row, l]
            if (rival !~ "^(" rivals ")( [0-9(].*)?$" || (ratio = paired(row, size, subject, size, rival)) == "")
                continue
            if (cells == "" || worse(row, ratio, value)) {
                value = ratio
                difference = gap
                cells = (shape[row] == "sweep" ? " at " bytes(size) : "") " | " shown(row, a_figure) " | " rival " | " \
                        shown(row, b_figure) " | " apart " | " sprintf("%.2f", ratio)
            }
        }
    }
    return cells
}

function judge_steps(row, subject,    s, from, to, ratio, cells) {
    for (s = 2; s <= size_count[row]; s++) {
        from = sizes[row, s - 1]
        to = sizes[row, s]
        if ((ratio = paired(row, to, subject, from, subject)) == "")
            continue
        if (test[row] == "bw")
            ratio = to / from / ratio
        if (cells == "" || ratio > value) {
            value = ratio
            cells = " at " bytes(to) " | " shown(row, a_figure) " | itself at " bytes(from) " | " shown(row, b_figure) \
                    " | " apart " | " sprintf("%.2f", ratio)
        }
    }
    return cells
}

function judge_figure(row, subject) {
    value = typical(row, sizes[row, 1], subject)
    return value == "" ? "" : " | " shown(row, value) " | | | |"
}

function holds(relation, limit) {
    if (relation ~ /=/ && value == limit)
        return 1
    return relation ~ /</ ? value < limit : value > limit
}

function print_target(row, target,    part, bound, cells, limit, result) {
    split(target, part, "; ")
    split(part[3], bound, " ")
    limit = bound[2]
    if (shape[row] == "steps") {
        cells = judge_steps(row, part[1])
    } else if (part[2] == "-") {
        cells = judge_figure(row, part[1])
        limit = shown(row, limit)
    } else {
        cells = judge_ratio(row, part[1], part[2])
    }
    if (cells == "") {
        gsub(/\|/, ", ", part[2])
        value = size_count[row] == 1 ? typical(row, sizes[row, 1], part[1]) : ""
        if (value == "" && ENVIRON["WITH"] != "")
            return
        cells = " | " (value == "" ? "" : shown(row, value)) " | " part[2] " | | |"
        result = "not run"
    } else if (bound[1] != "-" && cells ~ /\| unlike \|/) {
        result = "repeat"
    } else if (bound[1] != "-") {
        result = holds(bound[1], bound[2] + 0) || bound[4] && difference <= bound[4] + 0 ? "met" : "**short**"
    }
    tally[result]++
    sub(/<=/, "≤", bound[1])
    sub(/>=/, "≥", bound[1])
    printf "| %s | %s%s | %s | %s |\n", title[row], part[1], cells,
           bound[1] == "-" ? "" : bound[1] " " limit (bound[4] ? " or +" shown(row, bound[4]) : ""), result
}

# For a plot, a library's figure is that of its best variant.
function write_plot_data(row,    file, l, s, f, family, families, n, best, word, line, typ) {
    file = row ".dat"
    line = "size"
    for (l = 1; l <= label_count[row]; l++) {
        split(labels[row, l], word, " ")
        family[l] = word[1] (word[2] == "" ? "" : " " word[2])
        if (l == 1 || family[l] != family[l - 1])
            line = line "\t" (families[++n] = family[l])
    }
    print line >file
    for (s = 1; s <= size_count[row]; s++) {
        line = sizes[row, s]
        for (f = 1; f <= n; f++) {
            best = "NaN"
            for (l = 1; l <= label_count[row]; l++) {
                typ = family[l] == families[f] ? typical(row, sizes[row, s], labels[row, l]) : ""
                if (typ != "" && (best == "NaN" || worse(row, best, typ)))
                    best = typ
            }
            line = line "\t" best
        }
        print line >file
    }
}

function write_figures(row,    l, s, line, rule, typ) {
    printf "### %s\n\n", row >"figures.md"
    if (size_count[row] == 1) {
        print "| Contender | Median |\n|---|---|" >"figures.md"
        for (l = 1; l <= label_count[row]; l++)
            print "| " labels[row, l] " | " shown(row, typical(row, sizes[row, 1], labels[row, l])) " |" >"figures.md"
    }
    for (s = 0; size_count[row] > 1 && s <= size_count[row]; s++) {
        line = "| " (s ? bytes(sizes[row, s]) : "Size") " |"
        rule = "\n|---|"
        for (l = 1; l <= label_count[row]; l++) {
            typ = typical(row, sizes[row, s], labels[row, l])
            line = line " " (!s ? labels[row, l] : typ == "" ? "" : shown(row, typ)) " |"
            rule = rule "---|"
        }
        print line (s ? "" : rule) >"figures.md"
    }
    print "" >"figures.md"
}

END {
    print "| Case | Subject | Figure | Compared with | Figure | Crossing | Ratio | Target | Result |"
    print "|---|---|--:|---|--:|--:|--:|---|---|"
    for (r = 1; r <= row_count; r++) {
        row = rows[r]
        if (!(row in size_count))
            continue
        for (t = 1; t <= target_count[row]; t++)
            print_target(row, targets[row, t])
        write_figures(row)
        if (shape[row] == "sweep")
            write_plot_data(row)
    }
    printf "\nTargets: %d met, %d short, %d to repeat, %d not run.\n", tally["met"], tally["**short**"], tally["repeat"],
           tally["not run"]
}
