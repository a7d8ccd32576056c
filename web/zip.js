// A ZIP archive of text files, not compressed. The layout is that of PKWARE's APPNOTE.TXT.

const CRC_TABLE = Uint32Array.from({ length: 256 }, (_, crc) => {
  for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (crc & 1 ? 0xedb88320 : 0);
  return crc;
});

const crc32 = (bytes) => ~bytes.reduce((crc, byte) => CRC_TABLE[(crc ^ byte) & 0xff] ^ (crc >>> 8), ~0);

const u16 = (value) => [value & 0xff, (value >>> 8) & 0xff];
const u32 = (value) => [...u16(value), ...u16(value >>> 16)];
const bytesOf = (...fields) => Uint8Array.from(fields.flat());

const [LOCAL, CENTRAL, END] = [0x04034b50, 0x02014b50, 0x06054b50];
const [VERSION, UTF8_NAMES, STORED] = [20, 0x800, 0];

function dosTime(when) {
  const time = (when.getHours() << 11) | (when.getMinutes() << 5) | (when.getSeconds() >> 1);
  const date = ((when.getFullYear() - 1980) << 9) | ((when.getMonth() + 1) << 5) | when.getDate();
  return [...u16(time), ...u16(date)];
}

/** `files` are pairs of a name and a text. */
export function zip(files) {
  const [parts, directory, now] = [[], [], dosTime(new Date())];
  let offset = 0;
  for (const file of files) {
    const [name, data] = file.map((text) => new TextEncoder().encode(text));
    const sizes = [u32(crc32(data)), u32(data.length), u32(data.length), u16(name.length), u16(0)].flat();
    const common = [u16(VERSION), u16(UTF8_NAMES), u16(STORED), now, sizes].flat();
    const header = bytesOf(u32(LOCAL), common);
    const noCommentDiskOrAttributes = Array(10).fill(0);
    parts.push(header, name, data);
    directory.push(bytesOf(u32(CENTRAL), u16(VERSION), common, noCommentDiskOrAttributes, u32(offset)), name);
    offset += header.length + name.length + data.length;
  }
  const [count, length] = [u16(files.length), new Blob(directory).size];
  const end = bytesOf(u32(END), u16(0), u16(0), count, count, u32(length), u32(offset), u16(0));
  return new Blob([...parts, ...directory, end], { type: "application/zip" });
}
