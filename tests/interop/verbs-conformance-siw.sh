# shellcheck shell=bash
# SPDX-License-Identifier: BSD-2-Clause
# The conformance suite of every link passes between two guests on siw.
. tests/interop/verbs.bash
conformance_between_guests siw
