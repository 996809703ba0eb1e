local card = Proto("srdlab", "srdlab device model")
local rdm = Proto("efa_rdm", "EFA RDM protocol v4")

local makers = { [1] = ProtoField.uint8, [2] = ProtoField.uint16, [4] = ProtoField.uint32, [8] = ProtoField.uint64 }
local type_names = {}
for id, packet in pairs(PACKETS) do type_names[id] = packet.name end

local BASE_HEADER = { { "type", 0, 1 }, { "version", 1, 1 }, { "flags", 2, 2 } }
local value_names = { kind = KINDS, op = OPS, status = STATUSES, type = type_names }
local in_hex = { flags = true, tag = true, connid = true, immediate = true }

local function declare(known, prefix, layout)
  for _, field in ipairs(layout) do
    local name, size = field[1], field[3]
    known[name] = known[name]
      or makers[size](prefix .. name, name, in_hex[name] and base.HEX or base.DEC, value_names[name])
  end
end

local card_fields = { text = ProtoField.string("srdlab.text", "text") }
local rdm_fields = { name = ProtoField.string("efa_rdm.name", "name") }
declare(card_fields, "srdlab.", HEADER)
declare(rdm_fields, "efa_rdm.", BASE_HEADER)
for _, packet in pairs(PACKETS) do declare(rdm_fields, "efa_rdm.", packet.fields) end
card.fields = card_fields
rdm.fields = rdm_fields

-- Adds a layout's fields to the tree, and returns the values of those that fit a Lua number.
local function add(tree, known, layout, bytes, start)
  local values = {}
  for _, field in ipairs(layout) do
    local range = bytes(start + field[2], field[3])
    tree:add_le(known[field[1]], range)
    if field[3] <= 4 then values[field[1]] = range:le_uint() end
  end
  return values
end

-- Returns the packet type's name, or nil for a payload that is not protocol v4.
local function dissect_payload(bytes, root)
  local length = bytes:len() - HEADER_SIZE
  if length < 2 or bytes(HEADER_SIZE + 1, 1):uint() ~= PROTOCOL_VERSION then return nil end
  local packet = PACKETS[bytes(HEADER_SIZE, 1):uint()]
  if not packet or length < packet.size then return nil end

  local tree = root:add(rdm, bytes(HEADER_SIZE, packet.size))
  tree:add(rdm_fields.name, packet.name):set_generated()
  add(tree, rdm_fields, BASE_HEADER, bytes, HEADER_SIZE)
  add(tree, rdm_fields, packet.fields, bytes, HEADER_SIZE)
  return packet.name
end

function card.dissector(bytes, info, root)
  if bytes:len() < HEADER_SIZE then return 0 end
  local tree = root:add(card, bytes(0, HEADER_SIZE))
  local header = add(tree, card_fields, HEADER, bytes, 0)
  info.cols.protocol = "srdlab"
  info.cols.src = "node" .. header.node

  if KINDS[header.kind] ~= "packet" then
    local text = bytes(HEADER_SIZE, bytes:len() - HEADER_SIZE)
    tree:add(card_fields.text, text)
    info.cols.info = (KINDS[header.kind] or "note") .. ": " .. text:string()
    return bytes:len()
  end

  local function has(flag) return math.floor(header.flags / flag) % 2 == 1 end
  local name = not has(DATAGRAM_FLAG) and not has(USER_DATA_FLAG) and dissect_payload(bytes, root)
  local outcome = header.status ~= 0 and " [" .. (STATUSES[header.status] or header.status) .. "]" or ""
  if name then info.cols.protocol = "EFA RDM" end
  info.cols.dst = "node" .. header.to_node
  info.cols.info = string.format("%s, %d bytes, qp %d > %d%s",
    name or OPS[header.op] or "?", header.length, header.qp, header.to_qp, outcome)
  return bytes:len()
end

DissectorTable.get("wtap_encap"):add((wtap_encaps or wtap).USER0, card)
