# What the rpm and the deb do around an upgrade or a removal. Each of their scripts begins with this file.
# It is for any POSIX shell. rpm would expand a per cent sign, so there is none.
#
# A running leaktop loads modules and starts helpers as it needs them. If its files changed under it, it could
# mix two versions inside a target, or be unable to detach. So every leaktop ends first, in order.

PYTHON=/usr/lib/leaktop/bin/python
STOPPED_UNITS=/run/leaktop.stopped-units
SECONDS_TO_END=90 # as long as systemd gives a service

has_systemd() { [ -d /run/systemd/system ]; }

# Its workers run the same Python, but under another name, and end with it.
running_leaktops() {
    for process in /proc/[0-9]*; do
        if [ "$process/exe" -ef $PYTHON ] && grep -qsx leaktop "$process/comm"; then
            echo "${process#/proc/}"
        fi
    done
}

# Ending `leaktop run` would end the command that it started, which is not the package's to end.
refuse_while_running_a_command() {
    for pid in $(running_leaktops); do
        if grep -qszx run "/proc/$pid/cmdline"; then
            echo "leaktop (process $pid) is running a command. Let it finish, or end it, and try again." >&2
            return 1
        fi
    done
}

stop_units() {
    has_systemd || return 0
    systemctl list-units --plain --no-legend --state=active,activating leaktop-watch.service 'leaktop@*.service' |
        cut -d' ' -f1 | tee -a $STOPPED_UNITS | xargs -r -d '\n' systemctl stop
}

# Installing starts nothing: only the units that stop_units stopped are listed.
restart_units() {
    has_systemd || return 0
    systemctl daemon-reload || true
    [ -e $STOPPED_UNITS ] || return 0
    xargs -r -d '\n' systemctl start <$STOPPED_UNITS || true
    rm -f $STOPPED_UNITS
}

end_other_leaktops() {
    for pid in $(running_leaktops); do
        echo "Ending leaktop (process $pid). It detaches, and keeps its result."
        kill -TERM "$pid" && kill -CONT "$pid" || true
    done
    for _ in $(seq $SECONDS_TO_END); do
        [ -n "$(running_leaktops)" ] || return 0
        sleep 1
    done
    echo "leaktop (process $(running_leaktops | xargs)) has not ended. End it, and try again." >&2
    return 1
}

end_every_leaktop() {
    refuse_while_running_a_command || return 1
    stop_units
    end_other_leaktops || { restart_units; return 1; }
}

# A leaktop that was killed has left its hooks behind, and after a removal nothing could undo them.
detach_from_everything() {
    for pid in $(grep -ls /memfd:leaktop-gate /proc/[0-9]*/maps | cut -d/ -f3); do
        /usr/bin/leaktop detach "$pid" || true
    done
}

before_removal() {
    end_every_leaktop || return 1
    rm -f $STOPPED_UNITS
    if command -v systemctl >/dev/null; then
        systemctl --quiet --no-reload disable leaktop-watch.service leaktop@.service || true
    fi
    detach_from_everything
}
