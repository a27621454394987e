# SPDX-License-Identifier: BSD-2-Clause
# Bash completion for viaduct. It reads the command's own --help, so the two cannot disagree.
# shellcheck shell=bash

_viaduct()
{
    local word=${COMP_WORDS[COMP_CWORD]} previous=${COMP_WORDS[COMP_CWORD - 1]}
    local command=("${1/#\~\//$HOME/}") depth=1 help words value
    help=$("${command[@]}" --help 2>/dev/null)
    while [[ $help == *Commands:* ]] && ((depth < COMP_CWORD)); do
        command+=("${COMP_WORDS[depth++]}")
        help=$("${command[@]}" --help 2>/dev/null)
    done
    # Bash splits --link=shm into three words.
    [[ $previous == = ]] && previous=${COMP_WORDS[COMP_CWORD - 2]}
    [[ $word == = ]] && word=
    value=$(awk -v option="$previous" '$1 == option && /^      --[^ ]+ [^ ]/ { print $2 }' <<<"$help")

    if [[ $help == *Commands:* ]]; then
        words="$(awk '/^  [a-z]/ { print $1 }' <<<"$help") --help"
        ((depth == 1)) && words+=" --version"
    elif [[ $value == [a-z]*\|* ]]; then
        words=${value//|/ }
    elif [[ $word == -* ]]; then
        words=$(sed -n 's/^  ... \(--[a-z-]*\).*/\1/p' <<<"$help")
    fi
    mapfile -t COMPREPLY < <(compgen -W "${words-}" -- "$word")
}
complete -o default -F _viaduct viaduct
