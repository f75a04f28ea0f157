//go:build linux

package service

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/gpumem/gpumem/internal/heap"
	"github.com/gpumem/gpumem/internal/share"
)

// Pages pass between processes as file descriptors, over an abstract Unix socket. Each import has its own
// connection:
//
//   - The importer sends the token, and the exporter answers with an offer. If the importer has all of the
//     offer's pages open already, the exchange ends here.
//   - Otherwise the importer sends one byte for each page, which is 1 if it wants that page.
//   - For each wanted page, the exporter sends a pageByte that carries the descriptor. If it cannot, it sends
//     an offer with a refusal instead.
const (
	pageByte = 'p'
	// sharePatience bounds each wait for the other process, which may have been stopped.
	sharePatience = time.Minute
)

// An offer is the exporter's answer to a token: the buffer's layout, or the reason for refusing.
type offer struct {
	share.Layout
	Refusal string `json:",omitempty"`
}

// Listening holds the descriptor of the exporter's socket, or -1 once the socket is closed. Package capi points
// Listening into C's memory, so that a forked child can close its copy of the descriptor. Otherwise that copy
// would outlive the exporter, and accept connections that nobody answers.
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

// answer is the exporter's side of a connection.
func answer(conn *net.UnixConn, redeem func(token []byte) (heap.Buffer, error)) {
	defer func() { _ = conn.Close() }()
	if err := sendPages(conn, redeem); !errors.Is(err, io.EOF) {
		_ = sendOffer(conn, offer{Refusal: err.Error()}) // if this fails too, the importer reports the lost connection
	}
}

// sendOffer writes an offer as JSON. It adds no newline, which the importer might take for the start of the
// next answer.
func sendOffer(conn *net.UnixConn, o offer) error {
	text, err := json.Marshal(o)
	if err == nil {
		_, err = conn.Write(text)
	}
	return err
}

// sendPages answers one importer. It returns io.EOF once the importer has all that it wants and hangs up.
func sendPages(conn *net.UnixConn, redeem func(token []byte) (heap.Buffer, error)) error {
	receive := func(into []byte) error {
		err := conn.SetDeadline(time.Now().Add(sharePatience))
		if err == nil {
			_, err = io.ReadFull(conn, into)
		}
		return err
	}
	token := make([]byte, tokenLength)
	if err := receive(token); err != nil {
		return err
	}
	b, err := redeem(token)
	if err != nil {
		return err
	}
	layout, _, err := share.Export(b, func(int) bool { return false })
	if err == nil {
		err = sendOffer(conn, offer{Layout: layout})
	}
	for wanted := make([]byte, len(layout.Sizes)); err == nil; {
		if err = receive(wanted); err != nil {
			break
		}
		var files []*os.File
		_, files, err = share.Export(b, func(i int) bool { return wanted[i] == 1 })
		for i := 0; i < len(files) && err == nil; i++ {
			_, _, err = conn.WriteMsgUnix([]byte{pageByte}, unix.UnixRights(int(files[i].Fd())), nil)
		}
		report(share.Pages{Files: files}.Close())
	}
	return err
}

// An exporter is the importer's connection to the exporting process. It uses blocking system calls rather than
// package net. A caller from C is bound to its thread, so with package net each answer would have to wake Go's
// poller first, and then that thread.
type exporter struct{ fd int }

// ask connects to an exporter, and returns the layout of a token's buffer.
func ask(socket, token string) (exporter, share.Layout, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return exporter{}, share.Layout{}, importError(err)
	}
	e, patience := exporter{fd}, unix.NsecToTimeval(sharePatience.Nanoseconds())
	err = errors.Join(unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &patience),
		unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_SNDTIMEO, &patience))
	if err == nil {
		if err = patiently(func() error { return unix.Connect(fd, &unix.SockaddrUnix{Name: socket}) }); errors.Is(err, unix.ECONNREFUSED) {
			err = fmt.Errorf("its process has ended, or is in another network namespace: %w", err)
		}
	}
	var layout share.Layout
	if err == nil {
		err = e.send([]byte(token))
	}
	if err == nil {
		layout, err = readOffer(e)
	}
	if err != nil {
		e.close()
	}
	return e, layout, importError(err)
}

func importError(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("gpumem: import a buffer: %w", err)
}

// patiently repeats a system call while it fails with EINTR or EAGAIN. After sharePatience it returns an error
// that says that the exporter does not answer.
func patiently(call func() error) error {
	for end := time.Now().Add(sharePatience); time.Now().Before(end); {
		if err := call(); !errors.Is(err, unix.EINTR) && !errors.Is(err, unix.EAGAIN) {
			return err
		}
	}
	return fmt.Errorf("its process does not answer: %w", os.ErrDeadlineExceeded)
}

func (e exporter) close() { _ = unix.Close(e.fd) }

func (e exporter) send(message []byte) (err error) {
	for n := 0; len(message) > 0 && err == nil; message = message[max(n, 0):] {
		err = patiently(func() (err error) {
			n, err = unix.SendmsgN(e.fd, message, nil, nil, unix.MSG_NOSIGNAL)
			return err
		})
	}
	return err
}

func (e exporter) receive(data, control []byte) (n, controlBytes int, err error) {
	err = patiently(func() (err error) {
		n, controlBytes, _, _, err = unix.Recvmsg(e.fd, data, control, unix.MSG_CMSG_CLOEXEC)
		return err
	})
	switch {
	case err != nil:
		return 0, 0, err
	case n == 0:
		return 0, 0, fmt.Errorf("its process has hung up: %w", io.ErrUnexpectedEOF)
	}
	return n, controlBytes, nil
}

func (e exporter) Read(data []byte) (int, error) {
	n, _, err := e.receive(data, nil)
	return n, err
}

func readOffer(from io.Reader) (share.Layout, error) {
	var o offer
	err := json.NewDecoder(from).Decode(&o)
	if err == nil && o.Refusal != "" {
		err = errors.New(o.Refusal)
	}
	return o.Layout, err
}

// fetch returns a file for each page that is wanted. The caller closes them, even after an error.
func (e exporter) fetch(wanted []bool) (files []*os.File, err error) {
	flags := make([]byte, len(wanted))
	for i := range wanted {
		if wanted[i] {
			flags[i] = 1
		}
	}
	err = e.send(flags)
	for left := bytes.Count(flags, []byte{1}); left > 0 && err == nil; left-- {
		var file *os.File
		if file, err = e.receivePage(); err == nil {
			files = append(files, file)
		}
	}
	return files, importError(err)
}

func (e exporter) receivePage() (*os.File, error) {
	first, control := make([]byte, 1), make([]byte, unix.CmsgSpace(4))
	_, n, err := e.receive(first, control)
	if err != nil {
		return nil, err
	}
	if first[0] != pageByte {
		_, err := readOffer(io.MultiReader(bytes.NewReader(first), e))
		return nil, errors.Join(errors.New("a page did not come"), err)
	}
	messages, err := unix.ParseSocketControlMessage(control[:n])
	var descriptors []int
	if err == nil && len(messages) == 1 {
		descriptors, err = unix.ParseUnixRights(&messages[0])
	}
	if len(descriptors) != 1 {
		for _, fd := range descriptors {
			_ = unix.Close(fd)
		}
		return nil, errors.Join(errors.New("a page came without its descriptor: too many files may be open"), err)
	}
	return os.NewFile(uintptr(descriptors[0]), "page"), nil
}
