/* SPDX-License-Identifier: BSD-2-Clause */
/* Counts what this process holds, for tests of leaks and bounds. */
#include "support/support.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static int count_entries(const char *path)
{
    DIR *dir = opendir(path);
    assert_that(dir);
    int count = 0;
    for (const struct dirent *entry; (entry = readdir(dir));)
        count += entry->d_name[0] != '.';
    closedir(dir);
    return count;
}

int count_descriptors(void)
{
    return count_entries("/proc/self/fd") - 1; /* less the one that reads it */
}

int count_threads(void)
{
    return count_entries("/proc/self/task");
}

int count_mappings(const char *text)
{
    FILE *maps = fopen("/proc/self/maps", "re");
    assert_that(maps);
    int count = 0;
    for (char line[4352]; fgets(line, sizeof(line), maps);)
        count += strstr(line, text) != NULL;
    fclose(maps);
    return count;
}

size_t resident_bytes(void)
{
    FILE *rollup = fopen("/proc/self/smaps_rollup", "re"); /* exact, which the counters in statm are not */
    assert_that(rollup);
    size_t kib = 0;
    for (char line[256]; fgets(line, sizeof(line), rollup);) {
        if (strncmp(line, "Rss:", 4) == 0)
            kib = strtoull(line + 4, NULL, 10);
    }
    fclose(rollup);
    assert_that(kib > 0);
    return kib * KIB;
}

int64_t cpu_time_ns(void)
{
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return used.tv_sec * INT64_C(1000000000) + used.tv_nsec;
}
