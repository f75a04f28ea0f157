//go:build !(linux && (amd64 || arm64))

package nvml

import "errors"

func load(string) (*library, error) { return nil, errors.New("it needs Linux") }
