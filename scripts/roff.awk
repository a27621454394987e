# SPDX-License-Identifier: BSD-2-Clause
# What the two generators of manual pages share. They set `page` to the file that is being written.

function put(line) { print line > page }

function begin_page(name, section, summary) {
    close(page)
    page = folder "/man" section "/" name "." section
    put(".nr HY 0\n.TH " name " " section " \"\" \"Viaduct " version "\" \"Viaduct Manual\"")
    put(".ad l\n.SH NAME\n" name " \\- " escape(summary))
}

# Makes any text safe as a line of roff.
function escape(text) {
    gsub(/\\/, "\\\\e", text)
    gsub(/-/, "\\\\-", text)
    gsub(/'/, "\\\\(aq", text)
    return text ~ /^\./ ? "\\&" text : text
}

# Sets each match of `pattern` in `font`, less `lead` characters before and `tail` after it, and appends `after`.
function set_in(font, text, pattern, lead, tail, after,    done) {
    done = ""
    while (match(text, pattern)) {
        done = done substr(text, 1, RSTART - 1) "\\f" font substr(text, RSTART + lead, RLENGTH - lead - tail) "\\fR" after
        text = substr(text, RSTART + RLENGTH)
    }
    return done text
}

# Writes lines of prose. An empty line ends a paragraph, " - " begins an item, and other indented lines keep their shape.
function put_prose(text,    lines, count, i, line, mode) {
    count = split(text, lines, "\n")
    mode = ""
    for (i = 1; i <= count; i++) {
        line = lines[i]
        if (line ~ /^ - /) {
            put((mode == "table" ? ".fi\n" : "") ".IP \\(bu 2")
            mode = "item"
            line = substr(line, 4)
        } else if (mode == "item" && line ~ /^   [^ ]/) {
            line = substr(line, 4)
        } else if (line ~ /^ /) {
            if (mode != "table")
                put(".nf")
            mode = "table"
        } else {
            if (mode == "table")
                put(".fi")
            if (mode == "item" || (line == "" && i > 1 && i < count))
                put(".PP")
            mode = ""
        }
        if (line != "")
            put(emphasise(escape(line)))
    }
    if (mode == "table")
        put(".fi")
}
