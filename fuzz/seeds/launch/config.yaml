defaults: [base, _self_]
a: &x { b: 1, c: [2, "d"] }
e:
  <<: *x
  f: ${a.b}
  g: ${oc.env:N,${oc.select:.f,3}}
  h: |
    text
a.b=2 +i.j=null --k 3
