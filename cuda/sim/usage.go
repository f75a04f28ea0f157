package sim

import (
	"errors"
	"fmt"
	"strings"
)

// ErrLeak is matched by the error of [Driver.Leaks].
var ErrLeak = errors.New("sim: leak")

// Usage is what the program holds from the driver, over all devices.
type Usage struct {
	// PhysicalBytes is device memory, counted once however often it is mapped.
	PhysicalBytes, PeakPhysicalBytes int64
	// AddressBytes is the sum of MemAddressReserve's ranges.
	AddressBytes int64
	// HostBytes is pinned memory, allocated or registered.
	HostBytes int64
	// HostPageBytes is the pages that were made with [cuda.MemOptions.OnHost].
	HostPageBytes int64
	// ManagedBytes is managed memory, which counts as neither device nor pinned memory.
	ManagedBytes int64

	Handles, Mappings, Reservations int
	PlainAllocs, ManagedAllocs      int
	HostAllocs, HostRegistrations   int
	Streams, Events                 int
	Captures, Graphs, Execs         int
	UserObjects                     int
	Modules                         int
	ContextRetains                  int
}

// Usage returns what is held now.
func (d *Driver) Usage() Usage {
	d.mu.Lock()
	defer d.mu.Unlock()
	u := d.usage
	u.Handles, u.Streams, u.Events = len(d.pages), len(d.streams), len(d.events)
	u.Captures, u.Execs = len(d.captures), len(d.execs)
	for _, g := range d.graphs {
		if !g.open && !g.embedded {
			u.Graphs++
		}
	}
	u.Modules, u.UserObjects = len(d.modules), len(d.objects)
	for _, dev := range d.devices {
		u.ContextRetains += dev.retains
	}
	return u
}

// ResetPeak lowers the peak of physical bytes to their present number.
func (d *Driver) ResetPeak() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.usage.PeakPhysicalBytes = d.usage.PhysicalBytes
}

// Leaks returns an error that lists whatever is still held, or nil.
func (d *Driver) Leaks() error {
	u := d.Usage()
	var held []string
	for _, kind := range []struct {
		name  string
		count int
	}{
		{"memory handles", u.Handles}, {"mappings", u.Mappings}, {"address reservations", u.Reservations},
		{"plain allocations", u.PlainAllocs}, {"managed allocations", u.ManagedAllocs}, {"host allocations", u.HostAllocs},
		{"host registrations", u.HostRegistrations}, {"streams", u.Streams}, {"events", u.Events},
		{"open captures", u.Captures}, {"graphs", u.Graphs}, {"executable graphs", u.Execs},
		{"user objects", u.UserObjects}, {"modules", u.Modules}, {"context retains", u.ContextRetains},
	} {
		if kind.count != 0 {
			held = append(held, fmt.Sprintf("%s: %d", kind.name, kind.count))
		}
	}
	if held == nil {
		return nil
	}
	return fmt.Errorf("%w: %s (%d device bytes, %d host bytes)", ErrLeak, strings.Join(held, ", "), u.PhysicalBytes, u.HostBytes)
}

// Calls returns how often the named methods of [cuda.Driver] were called, or
// all of them if none is named. Failed calls count. It panics on a wrong name.
func (d *Driver) Calls(methods ...string) int {
	d.mu.Lock()
	defer d.mu.Unlock()
	if len(methods) == 0 {
		return d.total
	}
	sum := 0
	for _, method := range methods {
		count, called := d.calls[method]
		if !called {
			mustBeMethod(method)
		}
		sum += count
	}
	return sum
}
