//go:build linux && cgo

// Command libgpumem is the shared library of the C interface. Build it with make lib.
package main

import _ "github.com/gpumem/gpumem/capi"

func main() {}
