/* SPDX-License-Identifier: BSD-2-Clause */
/* The entry point of each command; see struct cli_command. */
#ifndef CLI_COMMANDS_H
#define CLI_COMMANDS_H

int cli_info(int argc, char **argv);

#endif
