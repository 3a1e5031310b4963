// Package qmp is a small client for QEMU's machine protocol.
package qmp

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// The limits keep a QEMU that its guest has taken over from exhausting this process.
const (
	maxMessageBytes = 1 << 20
	maxQueuedEvents = 64
)

// Arguments are a command's arguments. QEMU's schema gives their types.
type Arguments map[string]any

// Error is QEMU's refusal of a command. The client stays usable after one.
type Error struct {
	Class       string `json:"class"`
	Description string `json:"desc"`
}

func (e *Error) Error() string { return e.Description }

type message struct {
	Greeting json.RawMessage `json:"QMP"`
	ID       uint64          `json:"id"`
	Return   json.RawMessage `json:"return"`
	Error    *Error          `json:"error"`
	Event    string          `json:"event"`
	Data     json.RawMessage `json:"data"`
}

// Client is one conversation with QEMU, for one goroutine. After any error but *Error, close it.
type Client struct {
	conn   *net.UnixConn
	lines  *bufio.Scanner
	lastID uint64
	events []message
}

// Open negotiates with the QEMU at the other end of conn. The client owns conn, which is closed
// on failure too.
func Open(ctx context.Context, conn *net.UnixConn) (*Client, error) {
	c := &Client{conn: conn, lines: bufio.NewScanner(conn)}
	c.lines.Buffer(nil, maxMessageBytes)
	err := c.within(ctx, func() error {
		for {
			// What QEMU owed to the last client may come before the greeting.
			if m, err := c.read(); err != nil || m.Greeting != nil {
				return err
			}
		}
	})
	if err != nil {
		err = fmt.Errorf("wait for QEMU's monitor: %w", err)
	} else {
		err = c.Execute(ctx, "qmp_capabilities", nil, nil)
	}
	if err != nil {
		conn.Close()
		return nil, err
	}
	return c, nil
}

// Close ends the conversation. QEMU then accepts another client.
func (c *Client) Close() error { return c.conn.Close() }

// Execute runs a command, and decodes its answer into result unless that is nil.
func (c *Client) Execute(ctx context.Context, command string, arguments Arguments, result any) error {
	return c.ExecuteWithFile(ctx, command, arguments, nil, result)
}

// ExecuteWithFile is Execute for the commands that take a file descriptor: getfd and add-fd.
func (c *Client) ExecuteWithFile(ctx context.Context, command string, arguments Arguments, file *os.File, result any) error {
	c.lastID++
	request, err := json.Marshal(struct {
		Command   string    `json:"execute"`
		Arguments Arguments `json:"arguments,omitempty"`
		ID        uint64    `json:"id"`
	}{command, arguments, c.lastID})
	if err != nil {
		return err
	}
	err = c.within(ctx, func() error {
		if err := c.write(append(request, '\n'), file); err != nil {
			return err
		}
		return c.readAnswer(result)
	})
	if err != nil {
		return fmt.Errorf("QEMU command %s: %w", command, err)
	}
	return nil
}

// NextEvent waits for an event of this name, drops those before it, and decodes its data unless
// that is nil.
func (c *Client) NextEvent(ctx context.Context, name string, data any) error {
	err := c.within(ctx, func() error {
		for {
			for len(c.events) > 0 {
				event := c.events[0]
				c.events = c.events[1:]
				if event.Event == name && data == nil {
					return nil
				} else if event.Event == name {
					return json.Unmarshal(event.Data, data)
				}
			}
			if _, err := c.read(); err != nil {
				return err
			}
		}
	})
	if err != nil {
		return fmt.Errorf("wait for QEMU's %s event: %w", name, err)
	}
	return nil
}

func (c *Client) write(request []byte, file *os.File) error {
	var rights []byte
	if file != nil {
		rights = unix.UnixRights(int(file.Fd()))
	}
	n, _, err := c.conn.WriteMsgUnix(request, rights, nil)
	if err == nil && n < len(request) {
		_, err = c.conn.Write(request[n:])
	}
	return err
}

func (c *Client) readAnswer(result any) error {
	for {
		m, err := c.read()
		switch {
		case err != nil:
			return err
		case m.ID != c.lastID:
		case m.Error != nil:
			return m.Error
		case result != nil:
			return json.Unmarshal(m.Return, result)
		default:
			return nil
		}
	}
}

// read returns the next message, and queues it if it is an event.
func (c *Client) read() (message, error) {
	if !c.lines.Scan() {
		if err := c.lines.Err(); err != nil {
			return message{}, err
		}
		return message{}, io.ErrUnexpectedEOF
	}
	var m message
	if err := json.Unmarshal(c.lines.Bytes(), &m); err != nil {
		return message{}, err
	}
	if m.Event != "" {
		c.events = append(c.events[max(0, len(c.events)+1-maxQueuedEvents):], m)
	}
	return m, nil
}

// within interrupts the I/O of step when ctx ends.
func (c *Client) within(ctx context.Context, step func() error) error {
	stop := context.AfterFunc(ctx, func() { _ = c.conn.SetDeadline(time.Unix(1, 0)) })
	defer stop()
	err := step()
	if errors.Is(err, os.ErrDeadlineExceeded) && ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}
