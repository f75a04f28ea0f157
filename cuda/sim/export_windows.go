package sim

import "errors"

const hasDescriptors = false

func descriptorWith(string) (int, error) { return 0, errors.ErrUnsupported }

func textOf(int) string { return "" }
