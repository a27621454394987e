# SPDX-License-Identifier: BSD-2-Clause
# Turns the --help texts of the command, the general one first, into a manual page.

BEGIN {
    folder = ENVIRON["folder"]
    begin_page("viaduct", 1, "measure, test and use RDMA-style connections")
}

function emphasise(text) { return set_in("B", text, "\\\\-\\\\-[a-z]([a-z]|\\\\-)*", 0, 0, "") }

function end_prose() {
    put_prose(prose)
    prose = ""
}

/^Usage: / {
    end_prose()
    usage = substr($0, length("Usage: ") + 1)
    name = usage
    sub(/ [^a-z].*/, "", name)
    if (++usages == 1)
        put(".SH SYNOPSIS\n.B " escape(usage) "\n.SH DESCRIPTION")
    else
        put((usages == 2 ? ".SH COMMANDS\n" : "") ".SS " escape(name) "\n.B " escape(usage) "\n.PP")
    listing = 0
    next
}

/^(Commands|Options):$/ { end_prose(); listing = 1; next }
listing && /^$/ { listing = 0; put(".PP"); next }
listing && /--help / { next }

# An option is its names and at most one value, which is in capitals or is a list of choices. A command is one word.
listing {
    if (!match($0, /^ +(-., )?--[a-z-]+( [A-Z][^ a-z]*| [^ ]*\|[^ ]*)? /))
        match($0, /^ +[^ ]+ /)
    term = substr($0, 1, RLENGTH - 1)
    text = substr($0, RLENGTH)
    sub(/^ +/, "", term)
    sub(/^ +/, "", text)
    put(".TP\n.B " escape(term) "\n" emphasise(escape(text)))
    next
}

{ prose = prose $0 "\n" }

END {
    end_prose()
    put(".SH SEE ALSO\n.BR viaduct (7),\n.BR viaduct_smbd (7),\n.BR vipl (7)")
}
