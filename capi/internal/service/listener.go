//go:build linux

package service

import (
	"errors"
	"net"
	"sync/atomic"
)

// Listening holds the descriptor of the exporter's socket, or -1 once that is closed.
// Package capi points it into C's memory, so that a forked child can close its copy.
// That copy would outlive the exporter, and take connections that nobody answers.
var Listening = new(atomic.Int32)

func listen(name string) (*net.UnixListener, error) {
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: name})
	if err != nil {
		return nil, err
	}
	raw, err := listener.SyscallConn()
	if err == nil {
		err = raw.Control(func(fd uintptr) { Listening.Store(int32(fd)) })
	}
	if err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	return listener, nil
}

func closeListener(listener *net.UnixListener) error {
	Listening.Store(-1)
	return listener.Close()
}
