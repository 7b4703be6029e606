#!/bin/sh
# Boots systemd as the first process of namespaces of its own, with no units but the journal's and loaderd's.
# The machine's files are read-only there. Needs root. Usage: systemd_namespace.sh CGROUP FOLDER
# CGROUP is an empty cgroup (version 2). FOLDER holds "units", and appears as /run/test.
set -eu

if [ $$ != 1 ]; then
    echo $$ >"$1/cgroup.procs"
    exec unshare --mount --pid --cgroup --net --uts --ipc --fork --kill-child --mount-proc sh "$0" "$@"
fi

mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/test /run/dev
mount --bind "$2" /run/test
mount -t tmpfs -o mode=755 tmpfs /run/dev
for node in null zero random urandom; do
    cp -a "/dev/$node" /run/dev/
done
mount --move /run/dev /dev
mount -t tmpfs tmpfs /tmp
mount -t tmpfs tmpfs /var/log
mount -t sysfs -o ro sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
mount --bind -o ro /proc/sys /proc/sys
mount -o remount,bind,ro /
for generators in /usr/lib/systemd/system-generators /usr/lib/systemd/user-generators; do
    [ ! -d "$generators" ] || mount -t tmpfs tmpfs "$generators"
done

exec env -i container=test SYSTEMD_UNIT_PATH=/run/test/units \
    setpriv --bounding-set=-sys_time,-sys_module,-sys_boot,-sys_rawio \
    /lib/systemd/systemd --unit=test.target --log-target=journal
