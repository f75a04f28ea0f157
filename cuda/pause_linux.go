package cuda

import (
	"time"

	"golang.org/x/sys/unix"
)

// nap does not use Go's timers, which in an idle program fire up to a millisecond late.
func nap(d time.Duration) {
	duration := unix.NsecToTimespec(int64(d))
	_ = unix.Nanosleep(&duration, nil) // a signal only makes it shorter
}
