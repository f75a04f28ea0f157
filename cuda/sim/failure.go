package sim

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/gpumem/gpumem/cuda"
)

// Failure chooses driver calls to fail. A failed call has no effect.
type Failure struct {
	// Method names a method of [cuda.Driver]. Empty means any.
	Method string
	// Nth counts such calls from now. 0 and 1 both mean the next.
	Nth int
	// Persist fails every such call from the Nth on.
	Persist bool
	// Result is what they return. The default is [cuda.ErrUnknown].
	Result cuda.Result
}

// Fail adds a failure to those pending. It panics if there is no such method.
func (d *Driver) Fail(f Failure) {
	if f.Method != "" {
		mustBeMethod(f.Method)
	}
	f.Result = cmp.Or(f.Result, cuda.ErrUnknown)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.failures = append(d.failures, f)
}

// mustBeMethod keeps a misspelt name from making a test that cannot fail.
func mustBeMethod(name string) {
	if other := map[string]string{"MemCreateWithOptions": "MemCreate", "Pause": "EventSynchronize"}[name]; other != "" {
		panic(fmt.Sprintf("sim: %s goes by the name %s", name, other))
	}
	if _, ok := reflect.TypeFor[cuda.Driver]().MethodByName(name); !ok {
		panic(fmt.Sprintf("sim: cuda.Driver has no method %q", name))
	}
}

// Poison sets a sticky error, as a faulting kernel does. Blocked host waits and
// later calls return r, except those that describe a device, set up a thread or
// release a context.
func (d *Driver) Poison(r cuda.Result) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.sticky = r
	d.progress.Broadcast()
}

// Heal cancels pending failures and the sticky error.
func (d *Driver) Heal() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.failures, d.sticky = nil, nil
}

// Injected returns how many calls [Driver.Fail] has failed.
func (d *Driver) Injected() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.injected
}

// SetHook has hook called before each driver call, on the caller's goroutine
// and with no lock held, so it may block or use the driver. nil removes it.
func (d *Driver) SetHook(hook func(method string)) { d.hook.Store(&hook) }

// failure returns the error, if any, that this call of method must return.
func (d *Driver) failure(method string) (err error) {
	for i := range d.failures {
		f := &d.failures[i]
		if f.Method != "" && f.Method != method {
			continue
		}
		if f.Nth--; f.Nth <= 0 {
			err = f.Result
			if !f.Persist {
				f.Result = 0
			}
		}
	}
	if err != nil {
		d.injected++
		d.failures = slices.DeleteFunc(d.failures, func(f Failure) bool { return f.Result == 0 })
		return err
	}
	if d.sticky != nil && !survivesFault(method) {
		return d.sticky
	}
	return nil
}

func survivesFault(method string) bool {
	switch method {
	case "DriverGetVersion", "HostMemAvailable", "CtxGetCurrent", "CtxSetCurrent", "CtxGetDevice", "ThreadExchangeStreamCaptureMode":
		return true
	}
	return strings.HasPrefix(method, "Device")
}
