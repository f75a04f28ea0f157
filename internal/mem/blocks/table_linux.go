package blocks

import "golang.org/x/sys/unix"

// preferHugePages ignores errors: the call is only advice, and some kernels do not support it.
func preferHugePages(memory []byte) { _ = unix.Madvise(memory, unix.MADV_HUGEPAGE) }
