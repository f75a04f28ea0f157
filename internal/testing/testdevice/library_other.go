//go:build !(linux && (amd64 || arm64))

package testdevice

import "github.com/gpumem/gpumem/cuda"

func cu(string, ...any) error { return cuda.ErrNotSupported }
