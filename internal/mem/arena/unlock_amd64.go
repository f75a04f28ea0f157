//go:build !race

package arena

// On this processor any store is seen after the earlier ones. Go's atomic store does more, and costs as much as
// taking the lock. The compiler moves no access across a call, so this must stay one.
//
//go:noinline
func (e *Externals) unlock() { e.locked = 0 }
