# SPDX-License-Identifier: BSD-2-Clause
# Reads a public header as a list of items, each with its comment, and writes them out as manual pages.
# An item is a "topic" (/* ---- Title ---- */), "prose" (a comment alone), "code" (types and constants) or a "function".

BEGIN { folder = ENVIRON["folder"] }

function add(kind, text) {
    kinds[++items] = kind
    texts[items] = text
    comments[items] = comment
    topics[items] = topic
    comment = ""
}

function end_code(    name) {
    if (code == "")
        return
    add("code", code)
    if (match(code, /^(struct|enum) [a-z_]+ \{/))
        types[substr(code, 1, RLENGTH - 2)] = items
    else if (code ~ /^typedef (struct|union)/ && match(code, /[A-Z_]+;\n$/))
        types[substr(code, RSTART, RLENGTH - 2)] = items
    code = ""
}

/SPDX-License|^#(if|endif|pragma|include)|^#define [A-Z_]+_H$|^#define (IN|OUT)$|^extern "C"|^}$/ { next }

/^\/\* ---- / {
    topic = substr($0, 9, length($0) - 16)
    add("topic", topic)
    next
}

in_comment || /^\/\*/ {
    end_code()
    in_comment = $0 !~ /\*\/$/
    sub(/ *\*\/$/, "")
    sub(/^(\/\*\*?| \*) ?/, "")
    if ($0 != "" || (comment != "" && in_comment))
        comment = comment $0 "\n"
    next
}

prototype != "" || (/^[A-Za-z][^(\/]*[ *](vd_|Vip)[A-Za-z0-9_]*\(/ && !/^typedef/) {
    end_code()
    prototype = prototype $0 "\n"
    if ($0 !~ /;$/)
        next
    match(prototype, /[A-Za-z0-9_]+\(/)
    name = substr(prototype, RSTART, RLENGTH - 1)
    if (comment == "") {
        print FILENAME ":" FNR ": " name "() has no comment" > "/dev/stderr"
        failed = 1
    }
    add("function", prototype)
    names[items] = name
    prototype = ""
    next
}

/^$/ {
    end_code()
    if (comment != "")
        add("prose", "")
    next
}

{ code = code $0 "\n" }

function emphasise(text) {
    text = set_in("I", text, "@[A-Za-z0-9_]+", 1, 0, "")
    text = set_in("B", text, "`[^`]+`", 1, 1, "")
    return set_in("B", text, "(vd_|Vip)[A-Za-z0-9_]+\\(\\)", 0, 2, "()")
}

function first_sentence(text) {
    gsub(/\n/, " ", text)
    gsub(/[@`]/, "", text)
    sub(/[.:;]( .*)?$/, "", text)
    return text
}

function put_code(text,    lines, count, i) {
    count = split(text, lines, "\n")
    put(".EX")
    for (i = 1; i < count; i++)
        put(escape(lines[i]))
    put(".EE")
}

function put_item(i) {
    put(".PP")
    put_prose(comments[i])
    if (kinds[i] == "code") {
        if (comments[i] != "")
            put(".PP")
        put_code(texts[i])
    }
}

function put_synopsis(prototype) {
    put(".SH SYNOPSIS")
    put_code("#include <" header ".h>\n" (prototype == "" ? "" : "\n" prototype))
    put(".PP\nLink with \\fB\\-l" library "\\fR.")
}

function put_function(i,    text, at, other, type, heading, see) {
    text = first_sentence(comments[i])
    begin_page(names[i], 3, tolower(substr(text, 1, 1)) substr(text, 2))
    put_synopsis(texts[i])

    put(".SH DESCRIPTION")
    at = index(comments[i], "Return: ")
    put_prose(at ? substr(comments[i], 1, at - 1) : comments[i])
    if (at) {
        put(".SH RETURN VALUE")
        put_prose(substr(comments[i], at + length("Return: ")))
    }

    for (other = 1; other <= items; other++) {
        for (type in types) {
            if (types[type] == other && index(texts[i], type " ")) {
                if (!heading++)
                    put(".SH TYPES")
                put_item(other)
            }
        }
    }

    put(".SH NOTES")
    for (other = 1; other <= items; other++) {
        if (topics[other] != topics[i] || other == i)
            continue
        if (kinds[other] == "prose")
            put_item(other)
        if (kinds[other] == "function")
            see = see ".BR " names[other] " (3),\n"
    }
    put(".PP\nThe rules that hold for every call, and all constants, are in\n.BR " header " (7).")
    put(".SH SEE ALSO\n" see ".BR " header " (7)")
}

function put_overview(    i, summary) {
    summary = comments[1]
    sub(/^Viaduct: /, "", summary)
    begin_page(header, 7, first_sentence(summary))
    put_synopsis("")
    put(".SH DESCRIPTION")
    for (i = 1; i <= items; i++) {
        if (kinds[i] == "topic")
            put(".SS " escape(texts[i]))
        else if (kinds[i] == "function")
            put(".TP\n.BR " names[i] " (3)\n" escape(first_sentence(comments[i])) ".")
        else
            put_item(i)
    }
    put(".SH SEE ALSO\n.BR viaduct (1)")
}

END {
    for (i = 1; i <= items; i++) {
        if (kinds[i] == "function")
            put_function(i)
    }
    put_overview()
    exit failed
}
