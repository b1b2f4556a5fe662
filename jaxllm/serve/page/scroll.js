// Keeps the end of growing content in view, until the reader scrolls up.

const SLACK_PIXELS = 8;

/** Returns a function that goes back to the end. */
export function followEnd(scroller, content) {
  let following = true;
  let lastTop = 0;

  function toEnd() {
    following = true;
    scroller.scrollTop = scroller.scrollHeight;
    lastTop = scroller.scrollTop;
  }

  function noteScroll() {
    const atEnd = scroller.scrollHeight - scroller.clientHeight - scroller.scrollTop < SLACK_PIXELS;
    following = atEnd || (following && scroller.scrollTop >= lastTop);
    lastTop = scroller.scrollTop;
  }

  const observer = new ResizeObserver(() => following && toEnd());
  observer.observe(scroller);
  observer.observe(content);
  scroller.addEventListener("scroll", noteScroll);
  return toEnd;
}
