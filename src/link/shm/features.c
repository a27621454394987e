/* SPDX-License-Identifier: BSD-2-Clause */
/* Tries what shared memory needs on this machine, for vd_features(). */
#include "base/fd.h"
#include "link/shm/shm.h"

#include <errno.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

static int yama_scope(void)
{
    FILE *file = fopen("/proc/sys/kernel/yama/ptrace_scope", "re");
    if (!file)
        return 0;
    const int scope = fgetc(file) - '0';
    fclose(file);
    return scope;
}

/* Returns NULL if the kernel copies between this user's processes, or else why not. */
static const char *kernel_copy_obstacle(void)
{
    int from = 1;
    int to = 0;
    const struct iovec local = {&to, sizeof(to)};
    const struct iovec remote = {&from, sizeof(from)};
    if (process_vm_readv(getpid(), &local, 1, &remote, 1, 0) != sizeof(to))
        return "process_vm_readv is denied, as by a container's seccomp filter";
    int pidfd = vd_fd_adopt((int)syscall(SYS_pidfd_open, getpid(), 0));
    if (pidfd < 0)
        return "pidfd_open is denied or missing, so a peer's process id cannot be trusted";
    vd_fd_close(&pidfd);
    const int scope = yama_scope();
    return scope == 3 || (scope > 0 && geteuid() != 0) ? "Yama forbids it: kernel.yama.ptrace_scope is not 0" : NULL;
}

void vd_shm_features(vd_feature_fn *report, void *arg)
{
    char no_memfd[VD_ERROR_MAX];
    int fd = vd_memfd_create("viaduct-probe", 1);
    snprintf(no_memfd, sizeof(no_memfd), "memfd_create fails: %s", strerrordesc_np(fd < 0 ? -fd : 0));
    const char *obstacle = fd < 0 ? no_memfd : NULL;
    const char *kernel_obstacle = obstacle ? obstacle : kernel_copy_obstacle();
    vd_fd_close(&fd);

    const struct vd_feature features[] = {
        {"link", "shm", obstacle ? obstacle : "shared memory, between processes of this host", !obstacle},
        {"copy", "mapped", obstacle ? obstacle : "one plain copy, from memory of vd_alloc()", !obstacle},
        {"copy", "kernel",
         kernel_obstacle ? kernel_obstacle : "one copy by process_vm_readv and process_vm_writev, half at each end",
         !kernel_obstacle},
        {"copy", "staged", obstacle ? obstacle : "two copies at once, through a shared buffer", !obstacle},
    };
    for (size_t i = 0; i < VD_COUNT(features); i++)
        report(&features[i], arg);
}
