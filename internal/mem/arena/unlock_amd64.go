//go:build !race

package arena

// unlock releases the spin lock with a plain store. That is enough on amd64, where stores become visible in
// program order, and Go's atomic store would cost as much as taking the lock. unlock must not be inlined,
// because only the call keeps the compiler from moving memory accesses across the store.
//
//go:noinline
func (e *Externals) unlock() { e.locked = 0 }
