//go:build amd64 || arm64

package testdevice

import (
	"reflect"
	"runtime"

	"github.com/ebitengine/purego"

	"github.com/gpumem/gpumem/cuda"
)

// cu makes a driver call that libraries make and gpumem does not, so that
// [cuda.Driver] lacks it. Each argument is an integer, a pointer or a slice.
func cu(symbol string, args ...any) error {
	library, err := purego.Dlopen("libcuda.so.1", purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return err
	}
	function, err := purego.Dlsym(library, symbol)
	if err != nil {
		return err
	}
	var pinner runtime.Pinner
	defer pinner.Unpin()
	words := make([]uintptr, len(args))
	for i, arg := range args {
		switch v := reflect.ValueOf(arg); {
		case v.CanInt():
			words[i] = uintptr(v.Int())
		case v.CanUint():
			words[i] = uintptr(v.Uint())
		default:
			pinner.Pin(v.UnsafePointer())
			words[i] = v.Pointer()
		}
	}
	if result, _, _ := purego.SyscallN(function, words...); cuda.Result(result) != 0 {
		return cuda.Result(result)
	}
	return nil
}
