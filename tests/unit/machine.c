/* Limits read from described cgroup trees. */
#include <criterion/criterion.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "daemon/machine.h"

static char root[] = "/tmp/loaderd-machine-XXXXXX";

static void root_create(void) {
    cr_assert(mkdtemp(root));
}

static int entry_remove(const char *path, const struct stat *status, int type, struct FTW *place) {
    (void)status;
    (void)type;
    (void)place;
    return remove(path);
}

static void root_remove(void) {
    nftw(root, entry_remove, 8, FTW_DEPTH | FTW_PHYS);
}

static void put(const char *name, const char *text) {
    char path[256];
    snprintf(path, sizeof path, "%s/%s", root, name);
    for (char *slash = path + strlen(root); (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(path, 0700);
        *slash = '/';
    }
    FILE *file = fopen(path, "we");
    cr_assert(file);
    fputs(text, file);
    cr_assert_eq(fclose(file), 0);
}

TestSuite(machine, .init = root_create, .fini = root_remove);

Test(machine, a_parent_cgroup_limits_its_children) {
    put("proc/self/cgroup", "0::/job/step\n");
    put("sys/fs/cgroup/job/step/memory.max", "max\n");
    put("sys/fs/cgroup/job/step/cpu.max", "800000 100000\n");
    put("sys/fs/cgroup/job/memory.max", "4096000\n");
    put("sys/fs/cgroup/job/cpu.max", "250000 100000\n");
    cr_assert_eq(cgroup_memory_bytes(root), 4096000);
    cr_assert_eq(cgroup_cpu_count(root), 3);
}

Test(machine, a_container_sees_its_version_1_limits_at_the_top) {
    put("proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n");
    put("sys/fs/cgroup/memory/memory.limit_in_bytes", "8192\n");
    put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "200000\n");
    put("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    cr_assert_eq(cgroup_memory_bytes(root), 8192);
    cr_assert_eq(cgroup_cpu_count(root), 2);
}

Test(machine, max_and_missing_files_are_no_limit) {
    cr_assert_eq(cgroup_cpu_count(root), UINT64_MAX);
    put("proc/self/cgroup", "0::/\n");
    put("sys/fs/cgroup/cpu.max", "max 100000\n");
    cr_assert_eq(cgroup_memory_bytes(root), UINT64_MAX);
    cr_assert_eq(cgroup_cpu_count(root), UINT64_MAX);
}
